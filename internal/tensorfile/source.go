// Package tensorfile reads and writes the file formats that hold tensors.
package tensorfile

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// FromFile applies a reader to the file at path, and names the file in errors.
func FromFile[T any](path string, read func(io.Reader) (T, error)) (result T, err error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return result, tensor.Errorf(tensor.NotFound, "%q: %w; check the path", path, fs.ErrNotExist)
	}
	if err != nil {
		return result, err
	}
	defer file.Close() //nolint:errcheck // it was only read
	if result, err = read(file); err != nil {
		err = fmt.Errorf("%q: %w", path, err)
	}
	return result, err
}

// A source is the content of a file, unzipped if it needs to be.
type source struct {
	*bufio.Reader
	zipped bool
	offset int64
}

var gzipMagic = []byte{0x1f, 0x8b, 0x08}

func newSource(r io.Reader) (*source, error) {
	if r == nil {
		return nil, invalid("the reader is nil")
	}
	s := &source{Reader: bufio.NewReader(r)}
	// A short file fails later, with better words. The zeros rule out a safetensors header of that length.
	if start, _ := s.Peek(10); !bytes.HasPrefix(start, gzipMagic) || bytes.HasSuffix(start, []byte("\x00\x00\x00\x00\x00{\"")) {
		return s, nil
	}
	unzipped, err := gzip.NewReader(s.Reader)
	if err != nil {
		return nil, damaged(err)
	}
	return &source{Reader: bufio.NewReader(unzipped), zipped: true}, nil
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
		n, err := io.ReadFull(s, grown.Bytes()[copy(grown.Bytes(), data):])
		data, s.offset = grown.Bytes(), s.offset+int64(n)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, tensor.Errorf(tensor.DataLoss, "the file is truncated: expected %d bytes%s, found %d; get a whole copy",
				expected, map[bool]string{true: " once unzipped"}[s.zipped], s.offset)
		}
		if err != nil {
			return nil, damaged(err)
		}
	}
	return data, nil
}

// tensor reads elements that are stored in the given byte order.
func (s *source) tensor(dtype tensor.DType, shape tensor.Shape, order binary.ByteOrder, expected int64) (*tensor.Tensor, error) {
	size, err := shape.Bytes(dtype)
	if err != nil {
		return nil, err
	}
	data, err := s.next(size, expected)
	if err != nil {
		return nil, err
	}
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
	switch _, err := s.ReadByte(); {
	case errors.Is(err, io.EOF):
		return nil
	case err != nil:
		return damaged(err)
	}
	return tensor.Errorf(tensor.DataLoss, "the file goes on past the %d bytes that its header describes; get a sound copy", s.offset)
}

func damaged(err error) error {
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	if corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF) {
		return tensor.Errorf(tensor.DataLoss, "the compressed data is damaged or truncated (%w); get a sound copy", err)
	}
	return err
}

func invalid(format string, args ...any) error {
	return tensor.Errorf(tensor.InvalidArgument, format, args...)
}
