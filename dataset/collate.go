package dataset

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A collator keeps examples in a window, and joins them into the fields of batches. Its window must be released.
type collator struct {
	*settings
	held    window
	columns []column // of the first example
	padder  *padder  // nil unless fields are padded
	example [][]byte // scratch: the parts of a row
}

func (s *settings) newCollator() *collator {
	if s.padding != nil {
		return &collator{settings: s, held: &raggedWindow{}}
	}
	return &collator{settings: s, held: &evenWindow{}}
}

// store copies an example into the window. Rows count up from 0, and going back to 0 forgets all.
func (c *collator) store(row int, fields []any) error {
	if c.columns == nil {
		if err := c.adopt(fields); err != nil {
			return err
		}
	}
	if len(fields) != len(c.columns) {
		return invalid.Argument("it has %d fields, and those before it %d; give all the same", len(fields), len(c.columns))
	}
	c.example = c.example[:0]
	for i, field := range fields {
		t, err := tensor.From(field)
		if err != nil {
			return fmt.Errorf("field %d: %w", i, err)
		}
		if c.padder.pads(i) {
			prefix, err := c.padder.prefix(i, t)
			if err != nil {
				return err
			}
			c.example = append(c.example, prefix)
		} else if first := c.columns[i]; t.DType() != first.dtype || !t.Shape().Equal(first.shape) {
			return invalid.Argument("field %d is %v%v, but was %v%v before; give it one shape, or let its length vary with dataset.WithPadding",
				i, t.DType(), t.Shape(), first.dtype, first.shape)
		}
		c.example = append(c.example, t.Bytes())
	}
	return c.put(row, c.example)
}

// adopt takes the fields' types and shapes from the first example.
func (c *collator) adopt(fields []any) (err error) {
	for i, field := range fields {
		t, err := tensor.From(field)
		if _, isText := field.(string); isText {
			return invalid.Argument("field %d is a string; turn it into numbers, as in a function of dataset.WithMap", i)
		}
		if err != nil {
			return fmt.Errorf("field %d: %w", i, err)
		}
		c.columns = append(c.columns, column{t.DType(), t.Shape()})
	}
	if c.padding != nil {
		c.padder, err = newPadder(c.settings, c.columns)
	}
	return err
}

// put makes the window's next row.
func (c *collator) put(row int, parts [][]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	rest, err := c.held.place(row, size)
	if err != nil {
		return tensor.Errorf(tensor.ResourceExhausted, "a window of %d examples is too large, so lower dataset.WithShuffleWindow or the batch size: %w", row+1, err)
	}
	for _, part := range parts {
		rest = rest[copy(rest, part):]
	}
	return nil
}

// gather appends some of the window's rows to a batch's data.
func (c *collator) gather(data [][]byte, first, rows int) error {
	if c.padder != nil {
		for index := first; index < first+rows; index++ {
			if err := c.padder.gather(data, c.held.row(index)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := grow(data, c.columns, rows); err != nil {
		return err
	}
	for index := first; index < first+rows; index++ {
		rest := c.held.row(index)
		for i, column := range c.columns {
			data[i] = append(data[i], rest[:column.size()]...)
			rest = rest[column.size():]
		}
	}
	return nil
}

// finish makes a batch's fields from so many gathered rows, and keeps those from start up to stop. It pads first, so that
// all processes come to one length.
func (c *collator) finish(batch *Batch, data [][]byte, rows, start, stop int) (err error) {
	columns := c.columns
	if c.padder != nil {
		batch.Padding = c.padder.values
		columns, err = c.padder.finish(data)
		if err != nil {
			return err
		}
	}
	batch.Fields = tensorsOf(columns, data, rows)
	for i, field := range batch.Fields {
		batch.Fields[i], _ = field.Rows(start, stop) // which lie within the batch
	}
	return nil
}
