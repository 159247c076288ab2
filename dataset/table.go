package dataset

import (
	"context"
	"fmt"
	"iter"
	"math/rand/v2"
	"sync"

	"github.com/lockstep/lockstep/tensor"
)

// A Table is a [Source] of examples that are all in memory. It is safe for concurrent use.
type Table struct {
	fields    Batch
	batchSize int
	shuffled  bool
	seed      uint64
}

// An Option configures a Table.
type Option func(*Table)

// Shuffle gives each epoch an order of its own, which depends only on the seed and the epoch's number.
func Shuffle(seed uint64) Option { return func(t *Table) { t.shuffled, t.seed = true, seed } }

// NewTable batches the given fields. Each is a tensor or nested slices, as [tensor.From] takes them, with the
// examples along axis 0. An epoch's last batch is short if the examples do not divide evenly.
func NewTable(fields []any, batchSize int, options ...Option) (*Table, error) {
	if batchSize < 1 || len(fields) == 0 {
		return nil, invalid("a table needs at least one field and a positive batch size, not %d and %d", len(fields), batchSize)
	}
	t := &Table{batchSize: batchSize}
	for i, field := range fields {
		values, err := tensor.From(field)
		if err != nil {
			return nil, fmt.Errorf("field %d: %w", i, err)
		}
		t.fields = append(t.fields, values)
		if shape := values.Shape(); len(shape) == 0 || shape[0] != t.Len() {
			return nil, invalid("field %d has shape %v, but needs a row for each of the %d examples of field 0", i, shape, t.Len())
		}
	}
	for _, option := range options {
		if option != nil {
			option(t)
		}
	}
	return t, nil
}

// Len returns the number of examples.
func (t *Table) Len() int { return t.fields.Len() }

// Batches returns the number of batches in an epoch.
func (t *Table) Batches() int {
	if t.Len() == 0 {
		return 0
	}
	return 1 + (t.Len()-1)/t.batchSize
}

// Epoch implements [Source]. A shuffled table gathers each batch while the one before it is in use.
func (t *Table) Epoch(ctx context.Context, number int) iter.Seq2[Batch, error] {
	return func(yield func(Batch, error) bool) {
		var order []int
		if t.shuffled {
			order = rand.New(rand.NewPCG(t.seed, uint64(number))).Perm(t.Len())
		}
		var gathering sync.WaitGroup
		defer gathering.Wait()
		var current, next Batch
		for i := range t.Batches() {
			if err := ctx.Err(); err != nil {
				yield(nil, err)
				return
			}
			if gathering.Wait(); i == 0 || !t.shuffled {
				next = t.batch(i, order, nil)
			}
			if current, next = next, current; t.shuffled && i+1 < t.Batches() {
				gathering.Go(func() { next = t.batch(i+1, order, next) })
			}
			if !yield(current, nil) {
				return
			}
		}
	}
}

// batch returns the batch of the given index. If the rows have an order, it copies them: into spare, if that fits.
func (t *Table) batch(index int, order []int, spare Batch) Batch {
	start := index * t.batchSize
	stop := start + min(t.batchSize, t.Len()-start)
	batch := make(Batch, len(t.fields))
	for i, field := range t.fields {
		if batch[i], _ = field.Rows(start, stop); order == nil { // NewTable has checked the rows
			continue
		}
		if spare.Len() == stop-start {
			batch[i] = spare[i]
		} else {
			batch[i] = batch[i].Clone()
		}
		dst, src := batch[i].Bytes(), field.Bytes()
		size := len(dst) / (stop - start)
		for to, from := range order[start:stop] {
			copy(dst[to*size:][:size], src[from*size:])
		}
	}
	return batch
}
