package dataset

import (
	"context"
	"fmt"
	"iter"
	"math/rand/v2"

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

// Epoch implements [Source].
func (t *Table) Epoch(ctx context.Context, number int) iter.Seq2[Batch, error] {
	return func(yield func(Batch, error) bool) {
		var order []int
		if t.shuffled {
			order = rand.New(rand.NewPCG(t.seed, uint64(number))).Perm(t.Len())
		}
		var gathered Batch
		for i := range t.Batches() {
			start := i * t.batchSize
			stop := start + min(t.batchSize, t.Len()-start)
			batch, err := t.fields.rows(start, stop)
			if err == nil && t.shuffled {
				gathered = t.gather(gathered, batch, order[start:stop])
				batch = gathered
			}
			if err == nil {
				err = ctx.Err()
			}
			if err != nil {
				yield(nil, err)
				return
			}
			if !yield(batch, nil) {
				return
			}
		}
	}
}

func (b Batch) rows(start, stop int) (part Batch, err error) {
	part = make(Batch, len(b))
	for i, field := range b {
		if part[i], err = field.Rows(start, stop); err != nil {
			return nil, err
		}
	}
	return part, nil
}

// gather copies the given rows into a batch of like's shapes, for which it uses previous if that fits.
func (t *Table) gather(previous, like Batch, rows []int) Batch {
	batch := previous
	if previous.Len() != len(rows) {
		batch = make(Batch, len(like))
		for i, field := range like {
			batch[i] = field.Clone()
		}
	}
	for i, field := range t.fields {
		dst, src := batch[i].Bytes(), field.Bytes()
		size := len(dst) / len(rows)
		for to, from := range rows {
			copy(dst[to*size:][:size], src[from*size:])
		}
	}
	return batch
}
