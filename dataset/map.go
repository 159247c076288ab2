package dataset

import (
	"context"
	"fmt"
	"math/rand/v2"
)

// A MapFunc turns the values of one example into its fields, each as tensor.From takes it. Several calls run at once. A call
// owns its values, gives up what it returns, must not keep random, and must return when ctx ends.
type MapFunc func(ctx context.Context, random *rand.Rand, values []any) (fields []any, err error)

// WithMap passes each example through a function, on several goroutines and without changing the order. It is for work such as
// decoding, tokenizing and augmenting. Several maps run in the order of these options, each on the result of the one before.
//
// The values are what a stream's [Reader] gave, which may then be of any type, or a table's row of each field as a
// *tensor.Tensor. They are copies: of slices, maps and tensors, also within each other and in the exported fields of structs.
// Whatever else a value points to, the reader must leave unchanged.
//
// The random values depend only on the seed, the epoch, and the example's place in the unshuffled data. Under [WithLocalData] that
// is its place in the process's own data, so give each process another seed.
//
// Examples are mapped after they are shuffled, and a resume maps none that it skips. Under [WithPartition] a process maps only its
// own rows, unless a field is padded. The epoch ends at the first example in its order for which the function fails or panics.
func WithMap(seed uint64, apply MapFunc) Option {
	return func(s *settings) { s.maps = append(s.maps, seededMap{seed, apply}) }
}

// WithWorkers sets how many goroutines run the functions of [WithMap], up to 1,024. It changes no result. The default is one
// for each core; a function that mostly waits, as for a network, gains from more.
func WithWorkers(goroutines int) Option { return func(s *settings) { s.workers = goroutines } }

type seededMap struct {
	seed  uint64
	apply MapFunc
}

// An example is the input of the maps.
type example struct {
	index  int // in the unshuffled data
	values []any
}

// A plan is a batch before its examples are mapped. One without rows or with an error is the epoch's last.
type plan struct {
	header  Batch // without fields
	rows    int   // of all processes
	example func(row int) example
	err     error // of the source, after these rows
}

// A pendingBatch is a plan whose examples the workers have been given.
type pendingBatch struct {
	plan
	tasks       []task
	start, stop int // the tasks that are this process's rows
}

// mapEpoch is the producer of a source that has maps. It calls next for one plan after another.
func (s *settings) mapEpoch(ctx context.Context, epoch int, next func(context.Context) plan, emit func(Batch) bool) error {
	workers := s.startWorkers(ctx, epoch)
	defer workers.stop()
	collator, ring := s.newCollator(), s.newBufferRing()
	defer collator.held.release()

	var queue []pendingBatch
	for ended, isFirst := false, true; ; {
		for !ended && s.wantsMore(queue) {
			p := next(ctx)
			queue = append(queue, s.submit(workers, p, isFirst))
			ended, isFirst = p.rows == 0 || p.err != nil, false
		}
		head := queue[0]
		queue[0], queue = pendingBatch{}, queue[1:]
		batch, err := head.collect(collator, ring)
		if err != nil || head.rows == 0 || !emit(batch) {
			return err
		}
	}
}

// wantsMore bounds the read-ahead: behind the oldest batch there is enough for each worker to have an example.
func (s *settings) wantsMore(queue []pendingBatch) bool {
	if len(queue) == 0 {
		return true
	}
	ahead := 0
	for _, pending := range queue[1:] {
		ahead += max(len(pending.tasks), 1)
	}
	return s.prefetch > 0 && ahead < s.workers
}

// submit gives the workers those rows of a plan that this process needs.
func (s *settings) submit(workers *workerPool, p plan, isFirst bool) pendingBatch {
	start, stop := s.own(p.rows)
	first, count := start, stop-start
	switch {
	case s.padding != nil: // the longest of all rows decides the length
		first, count = 0, p.rows
	case count == 0 && p.rows > 0 && isFirst: // even an empty batch needs the fields' types and shapes
		first, count, start, stop = 0, 1, 0, 0
	}
	pending := pendingBatch{p, make([]task, count), start - first, stop - first}
	for i := range pending.tasks {
		pending.tasks[i].example = p.example(first + i)
		workers.submit(&pending.tasks[i])
	}
	return pending
}

// collect waits for the tasks in order, so that the first error is the one reported, and makes the batch.
func (p pendingBatch) collect(c *collator, ring *bufferRing) (Batch, error) {
	for row := range p.tasks {
		fields, err := p.tasks[row].wait()
		if err == nil {
			err = c.store(row, fields)
		}
		if err != nil {
			return Batch{}, fmt.Errorf("example %d: %w", p.tasks[row].index, err)
		}
	}
	if p.err != nil || p.rows == 0 {
		return Batch{}, p.err
	}
	batch, data := p.header, ring.next(len(c.columns)+len(c.masks))
	if err := c.gather(data, 0, len(p.tasks)); err != nil {
		return Batch{}, err
	}
	err := c.finish(&batch, data, len(p.tasks), p.start, p.stop)
	return batch, err
}
