// Package tensorfile reads and writes the file formats that hold tensors.
package tensorfile

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"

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
	exact  *input // set if no byte may be taken from it before it is needed
	room   []byte // for one piece of a tensor, and for that piece widened
}

// A budget counts the bytes of a file's tensors.
type budget struct{ used, limit int64 }

func unlimited() *budget { return &budget{limit: math.MaxInt64} }

func (b *budget) spend(size int64) error {
	if size > b.limit-b.used {
		return tensor.Errorf(tensor.ResourceExhausted,
			"the file says that it holds more than the limit of %d bytes; if that is so, raise the limit or split the file", b.limit)
	}
	b.used += size
	return nil
}

var gzipMagic = []byte{0x1f, 0x8b, 0x08}

func newSource(in *input, b *budget) (*source, error) {
	s := &source{Reader: bufio.NewReader(in), budget: b}
	return s, s.unzip()
}

// unzip puts gzip's reader in front, if the content needs that. It refuses a Git LFS pointer.
func (s *source) unzip() error {
	const gzipHeader = 10
	s.allow(gzipHeader)
	start, _ := s.Peek(gzipHeader) // a short file fails later, with better words
	if !bytes.HasPrefix(start, gzipMagic) || isSafetensors(start) {
		return CheckNoPointer(start)
	}
	s.allow(math.MaxInt64)
	unzipped, err := gzip.NewReader(s.Reader)
	if err != nil {
		return damaged(err)
	}
	s.Reader, s.zipped, s.exact = bufio.NewReader(unzipped), true, nil
	return nil
}

// isSafetensors tells a header whose length begins as gzip does. JSON follows it, where gzip has a flag of 0, 2 or 4.
func isSafetensors(start []byte) bool {
	return len(start) > 8 && binary.LittleEndian.Uint64(start) <= MaxHeader && bytes.ContainsAny(start[8:9], "{ \t\r\n")
}

// allow comes before reading size bytes.
func (s *source) allow(size int64) {
	if s.exact != nil {
		s.exact.allowed = max(size-int64(s.Buffered()), 0)
	}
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
	s.allow(int64(len(data)))
	n, err := io.ReadFull(s, data)
	s.offset += int64(n)
	return s.explain(err, expected)
}

func (s *source) skip(size int, expected int64) error {
	n, err := s.Discard(size)
	s.offset += int64(n)
	return s.explain(err, expected)
}

// selection returns the set of the names, or of all that are stored if there are none.
func selection(names, stored []string) (map[string]bool, error) {
	wanted := map[string]bool{}
	for _, name := range stored {
		wanted[name] = len(names) == 0
	}
	for _, name := range names {
		if _, found := wanted[name]; !found {
			return nil, tensor.Errorf(tensor.NotFound, "the file has no %q; choose among %q", name, stored)
		}
		wanted[name] = true
	}
	return wanted, nil
}

func (s *source) explain(err error, expected int64) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return tensor.Errorf(tensor.DataLoss, "the file is truncated: expected %d bytes%s, found %d; get a whole copy",
			expected, map[bool]string{true: " once unzipped"}[s.zipped], s.offset)
	}
	return damaged(err)
}

// tensor reads one, if the budget allows.
func (s *source) tensor(dtype tensor.DType, shape tensor.Shape, order binary.ByteOrder) (*tensor.Tensor, error) {
	size, err := shape.Bytes(dtype)
	if err == nil {
		err = s.admit(int64(size))
	}
	if err != nil {
		return nil, err
	}
	data, err := s.next(size, s.offset+int64(size))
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
	s.allow(math.MaxInt64)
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
	switch _, err := s.Peek(1); {
	case err == nil:
		return tensor.Errorf(tensor.DataLoss, "the file goes on past the %d bytes that its header describes; get a sound copy", s.offset)
	case errors.Is(err, io.EOF):
		return nil
	default:
		return damaged(err)
	}
}

// drain skips the rest of compressed content, for the checksum at its end.
func (s *source) drain() error {
	const padding = 1 << 20 // that no limit counts
	size, err := io.Copy(io.Discard, io.LimitReader(s, min(s.budget.limit-s.budget.used, math.MaxInt64-2*padding)+padding+1))
	if err != nil {
		return damaged(err)
	}
	return s.budget.spend(max(size-padding, 0))
}

func damaged(err error) error {
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	if corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader) ||
		errors.Is(err, io.ErrUnexpectedEOF) {
		return tensor.Errorf(tensor.DataLoss, "the compressed data is damaged or truncated (%w); get a sound copy", err)
	}
	return err
}
