package dataset

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/ragged"
	"github.com/lockstep/lockstep/tensor"
)

// WithPadding lets a field of a stream's examples vary in the length of its first axis. In each batch the value is put after
// the shorter ones, up to the longest. Fields are counted from 0, and each has a length of its own, of at least 1.
func WithPadding(field int, value float64) Option {
	return func(s *settings) {
		if s.padding == nil {
			s.padding = map[int]float64{}
		}
		s.padding[field] = value
	}
}

// WithPaddingToMultiple rounds each padded length up to a multiple, so that a few traces serve all batches.
func WithPaddingToMultiple(multiple int) Option { return func(s *settings) { s.multiple = multiple } }

// WithMask adds a field of bools, [examples, length], which are false where a field of [WithPadding] is padded. Masks
// follow the examples' own fields, in the order of these options.
func WithMask(field int) Option { return func(s *settings) { s.masks = append(s.masks, field) } }

func (s *settings) checkPadding() error {
	switch {
	case s.multiple < 1 || s.multiple > maxMultiple:
		return invalid.Argument("cannot pad to a multiple of %d; choose from 1 to %d", s.multiple, maxMultiple)
	case s.multiple > 1 && s.padding == nil:
		return invalid.Argument("lengths are to be a multiple of %d, but no field is padded; add dataset.WithPadding", s.multiple)
	}
	for _, field := range s.masks {
		if _, padded := s.padding[field]; !padded {
			return invalid.Argument("field %d has a mask, but is not padded; add dataset.WithPadding for it", field)
		}
	}
	return nil
}

// A padder makes the batches of a stream that has padded fields. In a window, each of those follows its length.
type padder struct {
	*settings
	fields []paddedField    // for each of the examples'
	values []*tensor.Tensor // as Batch.Padding has them
}

type paddedField struct {
	column                 // of one position along the first axis, if the field is padded
	value   *tensor.Tensor // nil if it is not
	prefix  [lengthSize]byte
	lengths []int // in the batch so far
}

const lengthSize = 8

// newPadder takes the fields of the first example.
func newPadder(s *settings, columns []column) (*padder, error) {
	p := &padder{settings: s, fields: make([]paddedField, len(columns)), values: make([]*tensor.Tensor, len(columns))}
	for i, c := range columns {
		p.fields[i].column = c
	}
	for _, i := range slices.Sorted(maps.Keys(s.padding)) {
		if i < 0 || i >= len(columns) {
			return nil, invalid.Argument("it has %d fields, so field %d cannot be padded; count them from 0", len(columns), i)
		}
		if len(columns[i].shape) == 0 {
			return nil, invalid.Argument("field %d is a scalar, which has no length to pad; leave out its dataset.WithPadding", i)
		}
		value, err := exactly(columns[i].dtype, s.padding[i])
		if err != nil {
			return nil, fmt.Errorf("field %d: %w", i, err)
		}
		p.fields[i].shape, p.fields[i].value, p.values[i] = columns[i].shape[1:], value, value
	}
	for range s.masks {
		p.values = append(p.values, tensor.Scalar(false))
	}
	return p, nil
}

// exactly returns a scalar of the value. Only a float may round it.
func exactly(dtype tensor.DType, value float64) (*tensor.Tensor, error) {
	element := kernel.Element(dtype, value)
	var held [1]float64
	kernel.Convert(tensor.Float64, memory.Bytes(held[:]), dtype, element)
	if !dtype.IsFloat() && held[0] != value {
		return nil, invalid.Argument("%v cannot hold the padding %v; read the field as another type, or pad with another value", dtype, value)
	}
	return tensor.WrapBytes(dtype, nil, element)
}

func (p *padder) pads(field int) bool { return p != nil && p.fields[field].value != nil }

// prefix returns what comes before an example's padded field in its row. It lasts until the next example.
func (p *padder) prefix(field int, t *tensor.Tensor) ([]byte, error) {
	f, shape := &p.fields[field], t.Shape()
	if t.DType() != f.dtype || len(shape) == 0 || !shape[1:].Equal(f.shape) {
		return nil, invalid.Argument("field %d is %v%v, but was a sequence of %v%v before; only its first axis may vary", field, t.DType(), shape, f.dtype, f.shape)
	}
	return binary.LittleEndian.AppendUint64(f.prefix[:0], uint64(shape[0])), nil
}

// gather appends a row to the batch's data, where the padded fields lie without gaps until the longest is known.
func (p *padder) gather(data [][]byte, row []byte) error {
	for i := range p.fields {
		f := &p.fields[i]
		size := f.size()
		if f.value != nil {
			length := int(binary.LittleEndian.Uint64(row))
			f.lengths, size, row = append(f.lengths, length), size*length, row[lengthSize:]
		}
		if err := reserve(data, i, len(data[i])+size); err != nil {
			return err
		}
		data[i], row = append(data[i], row[:size]...), row[size:]
	}
	return nil
}

// finish pads what was gathered, and fills the data of the masks. It returns the columns of the batch.
func (p *padder) finish(data [][]byte) ([]column, error) {
	columns := make([]column, len(data))
	for i, field := range p.masks {
		mask, lengths := len(p.fields)+i, p.fields[field].lengths
		total := 0
		for _, length := range lengths {
			total += length
		}
		err := reserve(data, mask, total)
		if err != nil {
			return nil, err
		}
		for range total {
			data[mask] = append(data[mask], 1)
		}
		columns[mask], err = p.pad(data, mask, column{dtype: tensor.Bool}, lengths)
		if err != nil {
			return nil, err
		}
	}
	for i := range p.fields {
		f := &p.fields[i]
		columns[i] = f.column
		if f.value == nil {
			continue
		}
		var err error
		columns[i], err = p.pad(data, i, f.column, f.lengths)
		if err != nil {
			return nil, err
		}
		f.lengths = f.lengths[:0]
	}
	return columns, nil
}

// pad spreads out the sequences in one field's data, and returns the column that they then make.
func (p *padder) pad(data [][]byte, field int, position column, lengths []int) (column, error) {
	longest := max(slices.Max(lengths), 1)
	length := longest + (p.multiple-longest%p.multiple)%p.multiple
	whole := slices.Concat(tensor.Shape{len(lengths), length}, position.shape)
	size, err := whole.Bytes(position.dtype)
	if err == nil {
		err = reserve(data, field, size)
	}
	if err != nil {
		return column{}, err
	}
	data[field] = data[field][:size]
	ragged.Pad(data[field], lengths, position.size(), p.values[field].Bytes())
	return column{position.dtype, whole[1:]}, nil
}
