package dataset

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"iter"
	"math/bits"
	"slices"
	"strconv"
	"unsafe"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A Table is a [Source] of examples that are all in memory. It is safe for concurrent use.
type Table struct {
	settings
	fields  []*tensor.Tensor
	columns []column
}

// worthAGoroutine is the size of a batch from which it is gathered by one. A smaller one is gathered by replicas that are
// waiting anyway, since on busy cores another goroutine would hold one of them up.
const worthAGoroutine = 1 << 20

// NewTable batches the given fields. Each is a tensor or nested slices, as [tensor.From] takes them, with the
// examples along axis 0. An epoch's last batch is short if the examples do not divide evenly.
func NewTable(fields []any, batchSize int, options ...Option) (*Table, error) {
	if len(fields) == 0 {
		return nil, invalid.Argument("a table needs at least one field")
	}
	s, err := newSettings(batchSize, options)
	if err != nil {
		return nil, err
	}
	if s.padding != nil {
		return nil, invalid.Argument("a table's examples have one shape, so it pads none; give dataset.NewStream a reader of them")
	}
	t, size := &Table{settings: s}, 0
	for i, field := range fields {
		values, err := tensor.From(field)
		if err != nil {
			return nil, fmt.Errorf("field %d: %w", i, err)
		}
		t.fields = append(t.fields, values)
		shape := values.Shape()
		if len(shape) == 0 || shape[0] != t.Len() {
			return nil, invalid.Argument("field %d has shape %v, but needs a row for each of the %d examples of field 0", i, shape, t.Len())
		}
		t.columns = append(t.columns, column{values.DType(), shape[1:]})
		size += t.columns[i].size()
	}
	t.window = t.Len()
	if t.maps == nil && (!t.shuffled || size*min(batchSize, t.Len()) < worthAGoroutine) {
		t.prefetch = 0
	}
	if t.shuffled && int64(t.Len()) > machine.Memory()/8 {
		return nil, tensor.Errorf(tensor.ResourceExhausted,
			"the order of %d examples would take more than this machine's %d bytes; use fewer, or leave out dataset.WithShuffle", t.Len(), machine.Memory())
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
	return t.batches(ctx, from, func(ctx context.Context, emit func(Batch) bool) error {
		total := t.Len()
		if from.Examples > total {
			return errPastTheEnd(from, total)
		}
		size := strconv.AppendInt(nil, int64(total), 10)
		if from.Bookmark != nil && !bytes.Equal(from.Bookmark, size) {
			return tensor.Errorf(tensor.FailedPrecondition, "the cursor is of a table of %.20q examples, and this has %d; resume with the data that it was made on", from.Bookmark, total)
		}
		order, err := t.order(from.Epoch)
		if err != nil {
			return err
		}
		name := t.orderName()
		header := func(next int) Batch {
			return Batch{Next: Cursor{Epoch: from.Epoch, Examples: next, Order: name, Bookmark: size}, Partial: t.partial(), Lossy: t.dropsShort}
		}
		if t.maps != nil {
			return t.mapEpoch(ctx, from.Epoch, t.planner(from.Examples, order, header), emit)
		}
		ring := t.newBufferRing()
		var current, next Batch
		var gathering *cores.Job // fills next, whose memory is its own until it is finished
		finish := func() {
			if gathering != nil {
				gathering.Finish()
			}
			gathering = nil
		}
		defer finish()
		for first, going := from.Examples, true; going; {
			current, next = next, Batch{}
			finish()
			if rows := t.rowsFrom(first); rows > 0 {
				start, stop := t.own(rows)
				next = header(first + rows)
				next.Fields, gathering, err = t.rows(first+start, first+stop, order, ring)
				if err != nil {
					return err
				}
				first += rows
			}
			going = (current.Fields == nil || emit(current)) && next.Fields != nil
		}
		return nil
	})
}

// rowsFrom returns the size of the batch that begins at a place in the epoch, or 0 if there is none.
func (t *Table) rowsFrom(first int) int {
	rows := min(t.batchSize, t.Len()-first)
	if t.dropsShort && rows < t.batchSize {
		return 0
	}
	return rows
}

// planner returns a function that plans one batch after another, from a place in the epoch.
func (t *Table) planner(next int, order []int, header func(next int) Batch) func(context.Context) plan {
	return func(context.Context) plan {
		first, rows := next, t.rowsFrom(next)
		next += rows
		return plan{header: header(next), rows: rows, example: func(row int) example {
			if order == nil {
				return t.example(first + row)
			}
			return t.example(order[first+row])
		}}
	}
}

// example returns a copy of one, which a map may change.
func (t *Table) example(index int) example {
	values := make([]any, len(t.fields))
	for i, c := range t.columns {
		row, _ := tensor.WrapBytes(c.dtype, c.shape, t.fields[i].Bytes()[index*c.size():][:c.size()]) // it is one row long
		values[i] = row.Clone()
	}
	return example{index, values}
}

// order returns the epoch's permutation of the examples, or nil if they keep their order or nothing tells them apart.
func (t *Table) order(epoch int) ([]int, error) {
	alike := t.maps == nil && !slices.ContainsFunc(t.fields, func(field *tensor.Tensor) bool { return field.Len() > 0 })
	if !t.shuffled || t.Len() == 0 || alike {
		return nil, nil
	}
	data, err := memory.TryNew(t.Len() * bits.UintSize / 8)
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the order of %d examples: %w", t.Len(), err)
	}
	order := unsafe.Slice((*int)(unsafe.Pointer(&data[0])), t.Len())
	for i := range order {
		order[i] = i
	}
	t.shuffle(epoch, 0, len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
	return order, nil
}

func errPastTheEnd(from Cursor, total int) error {
	return tensor.Errorf(tensor.OutOfRange, "the cursor is after example %d, but the epoch has %d; resume with the data that it was made on", from.Examples, total)
}

// rows returns views, or if there is an order, tensors that the job fills.
func (t *Table) rows(start, stop int, order []int, ring *bufferRing) (fields []*tensor.Tensor, gathering *cores.Job, err error) {
	if order == nil {
		for _, field := range t.fields {
			rows, _ := field.Rows(start, stop) // NewTable has checked the rows
			fields = append(fields, rows)
		}
		return fields, nil, nil
	}
	data := ring.next(len(t.fields))
	if err := grow(data, t.columns, stop-start); err != nil {
		return nil, nil, err
	}
	for i, c := range t.columns {
		data[i] = data[i][:(stop-start)*c.size()]
	}
	const partRows = 32
	return tensorsOf(t.columns, data, stop-start), cores.Offer((stop-start+partRows-1)/partRows, func(part int) {
		rows := order[start+part*partRows : min(start+(part+1)*partRows, stop)]
		for i, c := range t.columns {
			kernel.GatherRows(data[i][part*partRows*c.size():], t.fields[i].Bytes(), rows, c.size())
		}
	}), nil
}
