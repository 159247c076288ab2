package dataset

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A producer passes each batch of an epoch to emit, until that returns false.
type producer func(ctx context.Context, emit func(Batch) bool) error

// batches runs produce, ahead of the consumer if that is asked for. At most prefetch+2 batches are alive at a time.
func (s *settings) batches(ctx context.Context, from Cursor, produce producer) iter.Seq2[Batch, error] {
	return func(yield func(Batch, error) bool) {
		var err error
		going := true
		emit := func(b Batch) bool {
			if ctx.Err() != nil {
				return false
			}
			going = yield(b, nil)
			return going
		}
		switch {
		case ctx == nil || s.batchSize == 0 || from.Epoch < 0 || from.Examples < 0:
			err = invalid.Argument("an epoch needs a context, a source from its constructor, and a cursor that is not negative")
		case from.Examples > 0 && from.Order != s.orderName():
			err = tensor.Errorf(tensor.FailedPrecondition, "the data is %s, but the cursor is in data that was %s; go back to that",
				cmp.Or(s.orderName(), "not shuffled"), cmp.Or(from.Order, "not shuffled"))
		case s.prefetch == 0:
			err = produce(ctx, emit)
		default:
			err = ahead(ctx, s.prefetch, produce, emit)
		}
		if going && ctx != nil {
			err = cmp.Or(err, ctx.Err())
		}
		if going && err != nil {
			yield(Batch{}, err)
		}
	}
}

func ahead(ctx context.Context, depth int, produce producer, consume func(Batch) bool) (err error) {
	ctx, stop := context.WithCancel(ctx)
	ready := make(chan Batch, depth-1)
	produced := guard.ErrGoexit
	go func() {
		defer close(ready)
		defer guard.Recover(&produced)
		produced = produce(ctx, func(b Batch) bool {
			select {
			case ready <- b:
				return true
			case <-ctx.Done():
				return false
			}
		})
	}()
	defer func() { // also if the consumer panics
		stop()
		for range ready { // until the producer has ended
		}
		err = produced
	}()
	for b := range ready {
		if !consume(b) {
			break
		}
	}
	return nil
}

// A rack lends the memory of batches, and takes each back once enough later ones have been lent.
type rack struct {
	slots [][][]byte // by turn and field
	turn  int
}

// newRack allows for one batch more than are alive, which a table has begun to gather.
func (s *settings) newRack() *rack { return &rack{slots: make([][][]byte, s.prefetch+3)} }

// lend returns the memory for the fields of the next batch, emptied.
func (r *rack) lend(fields int) [][]byte {
	r.turn = (r.turn + 1) % len(r.slots)
	if r.slots[r.turn] == nil {
		r.slots[r.turn] = make([][]byte, fields)
	}
	for i, data := range r.slots[r.turn] {
		r.slots[r.turn][i] = data[:0]
	}
	return r.slots[r.turn]
}

// A column is the type and shape of one field of one example.
type column struct {
	dtype tensor.DType
	shape tensor.Shape
}

func (c column) size() int { return c.shape.Len() * c.dtype.Size() }

// grow makes room in each field's data for so many more rows, and keeps it aligned for any type.
func grow(data [][]byte, columns []column, rows int) error {
	for i, c := range columns {
		size := len(data[i]) + rows*c.size()
		if size <= cap(data[i]) {
			continue
		}
		grown, err := memory.TryNew(max(size, 2*len(data[i])))
		if err != nil {
			return tensor.Errorf(tensor.ResourceExhausted, "field %d of a batch: %w", i, err)
		}
		data[i] = append(grown[:0], data[i]...)
	}
	return nil
}

func tensorsOf(columns []column, data [][]byte, rows int) []*tensor.Tensor {
	fields := make([]*tensor.Tensor, len(columns))
	for i, c := range columns {
		fields[i], _ = tensor.WrapBytes(c.dtype, slices.Concat([]int{rows}, c.shape), data[i]) // it holds that many rows
	}
	return fields
}
