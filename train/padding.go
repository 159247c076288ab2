package train

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ragged"
	"github.com/lockstep/lockstep/tensor"
)

// Processes with data of their own have each padded to their own longest. A model needs one length on all replicas.

// agreeOnLengths gives each padded field, in all the offers, the longest length that it has in any.
func agreeOnLengths(offers []offer, model offer) error {
	for process, o := range offers {
		if !o.Done && !slices.Equal(o.Padded, model.Padded) {
			return invalid.Argument("process %d pads fields %v, and another %v; give all the same dataset.WithPadding", process, o.Padded, model.Padded)
		}
	}
	for _, field := range model.Padded {
		longest := 0
		for _, o := range offers {
			if !o.Done {
				longest = max(longest, o.Shapes[field][0])
			}
		}
		for _, o := range offers {
			if !o.Done {
				o.Shapes[field] = slices.Concat(tensor.Shape{longest}, o.Shapes[field][1:])
			}
		}
	}
	return nil
}

// padTo gives the batch's padded fields the lengths that an offer has. The source's own are left alone.
func (b *batch) padTo(agreed offer) (err error) {
	b.Fields = slices.Clone(b.Fields)
	for i, value := range b.Padding {
		if value == nil {
			continue
		}
		b.Fields[i], err = lengthened(b.Fields[i], value, agreed.Shapes[i][0])
		if err != nil {
			return err
		}
	}
	return nil
}

// lengthened returns a field whose axis 1 has been padded with a value, up to the given length.
func lengthened(field, value *tensor.Tensor, length int) (*tensor.Tensor, error) {
	shape := field.Shape()
	if shape[1] == length {
		return field, nil
	}
	longer, err := tensor.Zeros(field.DType(), slices.Concat([]int{shape[0], length}, shape[2:])...)
	if err != nil {
		return nil, err
	}
	copy(longer.Bytes(), field.Bytes())
	ragged.Pad(longer.Bytes(), slices.Repeat([]int{shape[1]}, shape[0]), shape[2:].Len()*field.DType().Size(), value.Bytes())
	return longer, nil
}

func checkPadding(fields, padding []*tensor.Tensor) error {
	if padding != nil && len(padding) != len(fields) {
		return invalid.Argument("the batch has Padding for %d of its %d fields; give nil for each that is not padded", len(padding), len(fields))
	}
	for i, value := range padding {
		if value != nil && (len(fields[i].Shape()) < 2 || value.DType() != fields[i].DType() || value.Len() != 1) {
			return invalid.Argument("field %d is %v%v, and its Padding %v%v; a padded field needs an axis 1, and one value of its type",
				i, fields[i].DType(), fields[i].Shape(), value.DType(), value.Shape())
		}
	}
	return nil
}
