package tabular

import "github.com/lockstep/lockstep/internal/invalid"

// Select returns an encoder of only some of the fields, in the given order. So a table that has no labels can be read for predictions.
func (e *Encoder) Select(fields ...int) (*Encoder, error) {
	if err := e.check(); err != nil {
		return nil, err
	}
	selected := &Encoder{}
	for _, i := range fields {
		if i < 0 || i >= len(e.fields) {
			return nil, invalid.Argument("the encoder has %d fields, and so no field %d; count them from 0", len(e.fields), i)
		}
		selected.fields = append(selected.fields, e.fields[i])
	}
	if err := selected.check(); err != nil {
		return nil, err
	}
	return selected, nil
}
