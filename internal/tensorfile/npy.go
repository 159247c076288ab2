package tensorfile

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

const (
	npyMagic     = "\x93NUMPY"
	maxNPYHeader = 1 << 16
)

var npyTypes = map[string]tensor.DType{
	"b1": tensor.Bool, "i1": tensor.Int8, "i2": tensor.Int16, "i4": tensor.Int32, "i8": tensor.Int64,
	"u1": tensor.Uint8, "u2": tensor.Uint16, "u4": tensor.Uint32, "u8": tensor.Uint64,
	"f2": tensor.Float16, "f4": tensor.Float32, "f8": tensor.Float64,
}

var errNPYType = errors.New("only bools, integers and floats of up to 64 bits can be read; convert it with astype")

// ReadNPY reads NumPy's format, in versions 1 to 3. Unless that is gzipped, it leaves whatever follows the array in r.
func ReadNPY(r io.Reader, limit int64) (*tensor.Tensor, error) {
	return decode(r, func(in *input) (*tensor.Tensor, error) {
		s := &source{Reader: bufio.NewReader(in), budget: &budget{limit: limit}, exact: in}
		if err := s.unzip(); err != nil {
			return nil, err
		}
		t, err := s.array()
		if err == nil && s.zipped {
			err = s.drain()
		}
		if err != nil {
			return nil, err
		}
		return t, nil
	})
}

func (s *source) array() (*tensor.Tensor, error) {
	text, err := readNPYHeader(s)
	if err != nil {
		return nil, err
	}
	h, err := parseNPYHeader(text)
	if err != nil {
		return nil, err
	}
	if !h.fortran || len(h.shape) < 2 {
		return s.tensor(h.dtype, h.shape, h.order)
	}
	stored, axes := slices.Clone(h.shape), make([]int, len(h.shape))
	slices.Reverse(stored)
	for i := range axes {
		axes[i] = len(axes) - 1 - i
	}
	reversed, err := s.tensor(h.dtype, stored, h.order)
	if err != nil {
		return nil, err
	}
	t, err := tensor.Zeros(h.dtype, h.shape...)
	if err == nil {
		kernel.Copy(context.Background(), kernel.ViewOf(t), kernel.View{Tensor: reversed, Layout: kernel.Dense(reversed.Shape()).Transpose(axes)})
	}
	return t, err
}

func readNPYHeader(s *source) (string, error) {
	start, err := s.next(10, 10)
	switch {
	case err != nil:
		return "", err
	case bytes.HasPrefix(start, []byte("PK")):
		return "", invalid.Argument("this is a zip archive, as numpy.savez writes, and not a .npy file; read it with dataset.ReadNPZ")
	case !bytes.HasPrefix(start, []byte(npyMagic)):
		return "", invalid.Argument("this is not a .npy file: it begins with %q, and not with %q", start[:len(npyMagic)], npyMagic)
	case start[6] < 1 || start[6] > 3:
		return "", invalid.Argument("the .npy file has version %d, and 1 to 3 can be read; save it again with numpy.save", start[6])
	}
	length := [4]byte{start[8], start[9]}
	if start[6] > 1 {
		if err := s.fill(length[2:], 12); err != nil {
			return "", err
		}
	}
	size := binary.LittleEndian.Uint32(length[:])
	if size > maxNPYHeader {
		return "", invalid.Argument("the .npy header takes %d bytes, and the limit is %d; save a plain array of numbers", size, maxNPYHeader)
	}
	text, err := s.next(int(size), s.offset+int64(size))
	return string(text), err
}

type npyHeader struct {
	dtype   tensor.DType
	order   binary.ByteOrder
	fortran bool
	shape   tensor.Shape
}

// parseNPYHeader reads a Python dictionary. Python 2 wrote an L after long integers.
func parseNPYHeader(text string) (h npyHeader, err error) {
	// Patterns in variables would link regexp into programs that read no such file.
	find := func(pattern string) []string { return regexp.MustCompile(pattern).FindStringSubmatch(text) }
	descr := find(`['"]descr['"]\s*:\s*(?:['"]([<>|=]?)([^'"]*)['"]|\[)`)
	fortran := find(`['"]fortran_order['"]\s*:\s*(True|False)`)
	shape := find(`['"]shape['"]\s*:\s*\(((?:\s*\d{1,18}L?\s*,)*(?:\s*\d{1,18}L?)?)\s*\)`)
	if descr == nil || fortran == nil || shape == nil {
		return h, invalid.Argument("the .npy header %.200q does not give a type, an order and a shape; save the array again with numpy.save", text)
	}
	if h.dtype = npyTypes[descr[2]]; h.dtype == 0 {
		return h, invalid.Argument("the array's type is %.40q, and %w", cmp.Or(descr[2], "record"), errNPYType)
	}
	h.order, h.fortran = binary.NativeEndian, fortran[1] == "True"
	if order, given := map[string]binary.ByteOrder{"<": binary.LittleEndian, ">": binary.BigEndian}[descr[1]]; given {
		h.order = order
	}
	for digits := range strings.FieldsFuncSeq(shape[1], func(r rune) bool { return r < '0' || r > '9' }) {
		length, err := strconv.Atoi(digits)
		if err != nil {
			return h, invalid.Argument("the array has an axis of length %s, which is too long for this machine", digits)
		}
		h.shape = append(h.shape, length)
	}
	return h, nil
}
