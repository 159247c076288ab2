package dataset

import (
	"cmp"
	"context"
	"fmt"
	"iter"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A Table is a [Source] of examples that are all in memory. It is safe for concurrent use.
type Table struct {
	settings
	fields  []*tensor.Tensor
	columns []column
}

// NewTable batches the given fields. Each is a tensor or nested slices, as [tensor.From] takes them, with the
// examples along axis 0. An epoch's last batch is short if the examples do not divide evenly.
func NewTable(fields []any, batchSize int, options ...Option) (*Table, error) {
	if len(fields) == 0 {
		return nil, invalid("a table needs at least one field")
	}
	s, err := newSettings(batchSize, options)
	if err != nil {
		return nil, err
	}
	t := &Table{settings: s}
	for i, field := range fields {
		values, err := tensor.From(field)
		if err != nil {
			return nil, fmt.Errorf("field %d: %w", i, err)
		}
		t.fields = append(t.fields, values)
		shape := values.Shape()
		if len(shape) == 0 || shape[0] != t.Len() {
			return nil, invalid("field %d has shape %v, but needs a row for each of the %d examples of field 0", i, shape, t.Len())
		}
		t.columns = append(t.columns, column{values.DType(), shape[1:]})
	}
	if t.window = t.Len(); !t.shuffled {
		t.prefetch = 0 // its batches are views
	}
	return t, nil
}

// Len returns the number of examples.
func (t *Table) Len() int { return Batch{Fields: t.fields}.Len() }

// Batches returns the number of batches in an epoch.
func (t *Table) Batches() int {
	if t.Len() == 0 {
		return 0
	}
	if t.dropsShort {
		return t.Len() / t.batchSize
	}
	return 1 + (t.Len()-1)/t.batchSize
}

// Epoch implements [Source].
func (t *Table) Epoch(ctx context.Context, from Cursor) iter.Seq2[Batch, error] {
	t = cmp.Or(t, &Table{}) // which batches refuses
	return t.batches(ctx, from, func(_ context.Context, emit func(Batch) bool) error {
		total := t.Len()
		if from.Examples > total {
			return errPastTheEnd(from, total)
		}
		order, name, rack := t.order(from.Epoch, 0, total), t.orderName(), t.newRack()
		for first := from.Examples; first < total && (!t.dropsShort || total-first >= t.batchSize); {
			rows := min(t.batchSize, total-first)
			start, stop := t.own(rows)
			fields := t.rows(first+start, first+stop, order, rack)
			if first += rows; !emit(Batch{fields, Cursor{Epoch: from.Epoch, Examples: first, Order: name}, t.partial()}) {
				break
			}
		}
		return nil
	})
}

func errPastTheEnd(from Cursor, total int) error {
	return tensor.Errorf(tensor.OutOfRange, "the cursor is after example %d, but the epoch has %d; resume with the data that it was made on", from.Examples, total)
}

// rows copies only if there is an order.
func (t *Table) rows(start, stop int, order []int, rack *rack) (fields []*tensor.Tensor) {
	if order == nil {
		for _, field := range t.fields {
			rows, _ := field.Rows(start, stop) // NewTable has checked the rows
			fields = append(fields, rows)
		}
		return fields
	}
	data := rack.lend(len(t.fields))
	for i, field := range t.fields {
		size := t.columns[i].size()
		if cap(data[i]) < (stop-start)*size {
			data[i] = memory.New((stop - start) * size)[:0]
		}
		for _, row := range order[start:stop] {
			data[i] = append(data[i], field.Bytes()[row*size:][:size]...)
		}
	}
	return tensorsOf(t.columns, data, stop-start)
}
