// Package tensorfile reads and writes the file formats that hold tensors.
package tensorfile

import (
	"archive/zip"
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/tensor"
)

// DefaultLimit is the most bytes of tensors that a reader returns unless it is told otherwise. A reader needs up
// to a third more while it reads a tensor, and as much again to turn one that is in Fortran order.
func DefaultLimit() int64 { return machine.Memory() / 3 }

// A source is the content of a file, unzipped if it needs to be.
type source struct {
	*bufio.Reader
	zipped bool
	offset int64
	budget *budget
}

// A budget counts the bytes of a file's tensors.
type budget struct{ used, limit int64 }

func (b *budget) spend(size int64) error {
	if size > b.limit-b.used {
		return tensor.Errorf(tensor.ResourceExhausted,
			"the file says that it holds more than the limit of %d bytes; if that is so, raise the limit or split the file", b.limit)
	}
	b.used += size
	return nil
}

var gzipMagic = []byte{0x1f, 0x8b, 0x08}

func newSource(r io.Reader, b *budget) (*source, error) {
	if r == nil {
		return nil, invalid.Argument("the reader is nil")
	}
	s := &source{Reader: bufio.NewReader(r), budget: b}
	// A short file fails later, with better words. The zeros rule out a safetensors header of that length.
	if start, _ := s.Peek(10); !bytes.HasPrefix(start, gzipMagic) || bytes.HasSuffix(start, []byte("\x00\x00\x00\x00\x00{\"")) {
		return s, nil
	}
	unzipped, err := gzip.NewReader(s.Reader)
	if err != nil {
		return nil, damaged(err)
	}
	s.Reader, s.zipped = bufio.NewReader(unzipped), true
	return s, nil
}

// next reads size bytes into aligned memory. That grows with what arrives, so a header that claims more than the
// file holds costs nothing. If the file is too short, the error says that it needs expected bytes in all.
func (s *source) next(size int, expected int64) ([]byte, error) {
	const first, growth = 64 << 10, 4
	lengths := []int{size}
	for length := size; length > first; lengths = append(lengths, length) {
		length /= growth
	}
	var data []byte
	for _, length := range slices.Backward(lengths) {
		grown, err := tensor.Zeros(tensor.Uint8, length)
		if err != nil {
			return nil, err
		}
		if err := s.fill(grown.Bytes()[copy(grown.Bytes(), data):], expected); err != nil {
			return nil, err
		}
		data = grown.Bytes()
	}
	return data, nil
}

func (s *source) fill(data []byte, expected int64) error {
	n, err := io.ReadFull(s, data)
	s.offset += int64(n)
	return s.explain(err, expected)
}

func (s *source) skip(size int, expected int64) error {
	n, err := s.Discard(size)
	s.offset += int64(n)
	return s.explain(err, expected)
}

func wanted(names []string, name string) bool { return len(names) == 0 || slices.Contains(names, name) }

func checkAllThere(names, stored []string) error {
	for _, name := range names {
		if !slices.Contains(stored, name) {
			return tensor.Errorf(tensor.NotFound, "the file has no %q; choose among %q", name, stored)
		}
	}
	return nil
}

func (s *source) explain(err error, expected int64) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return tensor.Errorf(tensor.DataLoss, "the file is truncated: expected %d bytes%s, found %d; get a whole copy",
			expected, map[bool]string{true: " once unzipped"}[s.zipped], s.offset)
	}
	return damaged(err)
}

// last reads the one tensor that the rest of the file holds.
func (s *source) last(dtype tensor.DType, shape tensor.Shape, order binary.ByteOrder) (*tensor.Tensor, error) {
	size, err := shape.Bytes(dtype)
	if err == nil {
		err = s.admit(int64(size))
	}
	if err != nil {
		return nil, err
	}
	data, err := s.next(size, s.offset+int64(size))
	if err == nil {
		err = s.end()
	}
	if err != nil {
		return nil, err
	}
	return decoded(dtype, shape, data, order)
}

// admit refuses a rest of the file that is past the limit. If the file is plainly too short for it, it says so instead.
func (s *source) admit(size int64) error {
	err := s.budget.spend(size)
	if err == nil {
		return nil
	}
	if rest, peekErr := s.Peek(s.Size()); peekErr != nil && int64(len(rest)) < size {
		expected := s.offset + min(size, math.MaxInt64-s.offset)
		s.offset += int64(len(rest))
		return s.explain(peekErr, expected)
	}
	return err
}

// decoded makes a tensor of elements that are stored in the given byte order.
func decoded(dtype tensor.DType, shape tensor.Shape, data []byte, order binary.ByteOrder) (*tensor.Tensor, error) {
	if dtype == tensor.Bool {
		for i, b := range data {
			data[i] = min(b, 1)
		}
	}
	swapUnlessNative(data, dtype, order)
	return tensor.WrapBytes(dtype, shape, data)
}

func isNative(order binary.ByteOrder) bool {
	probe := []byte{1, 0}
	return order.Uint16(probe) == binary.NativeEndian.Uint16(probe)
}

func swapUnlessNative(data []byte, dtype tensor.DType, order binary.ByteOrder) {
	if dtype.Size() > 1 && !isNative(order) {
		for element := range slices.Chunk(data, dtype.Size()) {
			slices.Reverse(element)
		}
	}
}

// end checks that nothing follows, which also makes gzip verify its checksum.
func (s *source) end() error {
	switch next, err := s.Peek(len(npyMagic)); {
	case string(next) == npyMagic:
		return invalid.Argument("the file holds one array after another; save them together with numpy.savez, and read them with dataset.ReadNPZ")
	case len(next) > 0:
	case errors.Is(err, io.EOF):
		return nil
	default:
		return damaged(err)
	}
	return tensor.Errorf(tensor.DataLoss, "the file goes on past the %d bytes that its header describes; get a sound copy", s.offset)
}

func damaged(err error) error {
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	if corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader) ||
		errors.Is(err, zip.ErrChecksum) || errors.Is(err, zip.ErrFormat) || errors.Is(err, io.ErrUnexpectedEOF) {
		return tensor.Errorf(tensor.DataLoss, "the compressed data is damaged or truncated (%w); get a sound copy", err)
	}
	return err
}
