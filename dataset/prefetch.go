package dataset

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"golang.org/x/sync/errgroup"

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
			err = prefetch(ctx, s.prefetch, produce, emit)
		}
		if going && err == nil {
			err = ctx.Err()
		}
		if going && err != nil {
			yield(Batch{}, err)
		}
	}
}

// prefetch runs produce on a goroutine of its own, and consume on the caller's. It returns only once produce has, so the
// source's reader and memory are never used after the epoch.
func prefetch(ctx context.Context, depth int, produce producer, consume func(Batch) bool) (err error) {
	ctx, stop := context.WithCancel(ctx)
	ready := make(chan Batch, depth-1) // the producer holds one more while it waits to send
	send := func(b Batch) bool {
		select {
		case ready <- b:
			return true
		case <-ctx.Done():
			return false
		}
	}
	var producing errgroup.Group
	returned := false // a group takes a goroutine that calls runtime.Goexit for one that succeeded
	producing.Go(func() (err error) {
		defer close(ready)
		defer guard.Recover(&err)
		err = produce(ctx, send)
		returned = true
		return err
	})
	defer func() { // also if the consumer panics
		stop()
		err = producing.Wait()
		if err == nil && !returned {
			err = guard.ErrGoexit
		}
	}()
	for b := range ready {
		if !consume(b) {
			break
		}
	}
	return nil
}

// A bufferRing holds the memory of batches, and reuses each once enough later ones have been made. It belongs to the
// producer. It needs no lock, since the ring is longer than the number of batches that can be alive.
type bufferRing struct {
	slots   [][][]byte // by batch and field
	current int
}

// newBufferRing allows for one batch more than are alive, which a table has begun to gather.
func (s *settings) newBufferRing() *bufferRing {
	return &bufferRing{slots: make([][][]byte, s.prefetch+3)}
}

// next returns the memory for the fields of the next batch, emptied.
func (r *bufferRing) next(fields int) [][]byte {
	r.current = (r.current + 1) % len(r.slots)
	if r.slots[r.current] == nil {
		r.slots[r.current] = make([][]byte, fields)
	}
	for i, data := range r.slots[r.current] {
		r.slots[r.current][i] = data[:0]
	}
	return r.slots[r.current]
}

// A column is the type and shape of one field of one example.
type column struct {
	dtype tensor.DType
	shape tensor.Shape
}

func (c column) size() int { return c.shape.Len() * c.dtype.Size() }

// grow makes room in each field's data for so many more rows.
func grow(data [][]byte, columns []column, rows int) error {
	for i, c := range columns {
		if err := reserve(data, i, len(data[i])+rows*c.size()); err != nil {
			return err
		}
	}
	return nil
}

// reserve makes room in one field's data for so many bytes in all, and keeps it aligned for any type.
func reserve(data [][]byte, field, size int) error {
	if size <= cap(data[field]) {
		return nil
	}
	grown, err := memory.TryNew(max(size, 2*len(data[field])))
	if err != nil {
		return tensor.Errorf(tensor.ResourceExhausted, "field %d of a batch: %w", field, err)
	}
	data[field] = append(grown[:0], data[field]...)
	return nil
}

func tensorsOf(columns []column, data [][]byte, rows int) []*tensor.Tensor {
	fields := make([]*tensor.Tensor, len(columns))
	for i, c := range columns {
		fields[i], _ = tensor.WrapBytes(c.dtype, slices.Concat([]int{rows}, c.shape), data[i]) // it holds that many rows
	}
	return fields
}
