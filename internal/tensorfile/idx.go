package tensorfile

import (
	"encoding/binary"
	"io"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

var idxTypes = map[byte]tensor.DType{
	0x08: tensor.Uint8, 0x09: tensor.Int8, 0x0b: tensor.Int16, 0x0c: tensor.Int32, 0x0d: tensor.Float32, 0x0e: tensor.Float64,
}

// ReadIDX reads the format of MNIST: two zero bytes, the type, the rank, each axis as a uint32, and the elements,
// all big-endian.
func ReadIDX(r io.Reader, limit int64) (*tensor.Tensor, error) {
	return decode(r, func(in *input) (*tensor.Tensor, error) { return readIDX(in, limit) })
}

func readIDX(in *input, limit int64) (*tensor.Tensor, error) {
	s, err := newSource(in, &budget{limit: limit})
	if err != nil {
		return nil, err
	}
	magic, err := s.next(4, 4)
	if err != nil {
		return nil, err
	}
	dtype, shape := idxTypes[magic[2]], make(tensor.Shape, magic[3])
	if magic[0] != 0 || magic[1] != 0 || dtype == 0 {
		return nil, invalid.Argument("this is not an IDX file: it begins with %q, and not with two zero bytes and a type code", magic)
	}
	lengths, err := s.next(4*len(shape), int64(4+4*len(shape)))
	if err != nil {
		return nil, err
	}
	for axis := range shape {
		shape[axis] = int(binary.BigEndian.Uint32(lengths[4*axis:]))
	}
	t, err := s.tensor(dtype, shape, binary.BigEndian)
	if err == nil {
		err = s.end()
	}
	if err != nil {
		return nil, err
	}
	return t, nil
}
