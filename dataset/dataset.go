// Package dataset turns examples into batches, and reads the files that they come in.
//
// A [Table] batches examples that are in memory, and a [Stream] those of a reader that can only go forward. Neither
// knows of replicas, so the order of the examples is the same on any number. [WithMap] decodes or augments the examples of
// either, on several goroutines.
package dataset

import (
	"context"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A Batch is some examples.
type Batch struct {
	// Fields has one tensor for each field of the examples, such as images and labels. Axis 0 counts the examples.
	Fields []*tensor.Tensor
	// Next is where the following batch begins.
	Next Cursor
	// Partial says that these are only one process's rows of the batch. See [WithPartition] and [WithLocalData].
	Partial bool
	// Lossy says that the epoch may leave out some examples, which is no way to evaluate. See [WithoutShortBatch].
	Lossy bool
	// Padding is nil, or has for each field the scalar with which its axis 1 has been padded, or nil. It lets processes
	// that have data of their own pad further, to one length. See [WithPadding].
	Padding []*tensor.Tensor
}

// Len returns the number of examples.
func (b Batch) Len() int {
	if len(b.Fields) == 0 || len(b.Fields[0].Shape()) == 0 {
		return 0
	}
	return b.Fields[0].Shape()[0]
}

// A Cursor is a place in the data. The zero Cursor is the start of the first epoch. Checkpoints hold it as JSON.
type Cursor struct {
	Epoch    int    `json:"epoch"`
	Examples int    `json:"examples"`           // of the epoch, before this place
	Order    string `json:"order,omitempty"`    // how the examples are shuffled, if they are
	Bookmark []byte `json:"bookmark,omitempty"` // whatever else the source needs to find it
}

// A Source gives batches.
type Source interface {
	// Epoch yields the batches from the cursor to the end of its epoch, and stops after an error. A batch's memory may
	// be reused once the next is asked for: clone its tensors to keep them.
	Epoch(ctx context.Context, from Cursor) iter.Seq2[Batch, error]
}

const (
	defaultWindow = 10_000
	maxPrefetch   = 1024
	maxWorkers    = 1024
	maxMultiple   = 1 << 30
)

// settings are what a Table and a Stream share.
type settings struct {
	batchSize, window, prefetch int
	shuffled, dropsShort, local bool
	seed                        uint64
	start, stop, replicas       int // of the partition

	padding  map[int]float64 // by field
	multiple int             // of padded lengths
	masks    []int           // the fields that get one

	maps    []seededMap
	workers int // that run them
}

// An Option configures a Table or a Stream.
type Option func(*settings)

// WithShuffle gives each epoch an order of its own, which depends only on the seed and the epoch's number.
func WithShuffle(seed uint64) Option { return func(s *settings) { s.shuffled, s.seed = true, seed } }

// WithShuffleWindow sets how many consecutive examples a stream holds and shuffles at a time. The default is 10,000. A
// table always shuffles all.
func WithShuffleWindow(examples int) Option { return func(s *settings) { s.window = examples } }

// WithoutShortBatch leaves out an epoch's last batch if it is short.
func WithoutShortBatch() Option { return func(s *settings) { s.dropsShort = true } }

// WithLocalData says that the examples are this process's own, and that the other processes of its device have others. The
// batch size is then this process's. A process that runs out gives empty batches until all have.
func WithLocalData() Option { return func(s *settings) { s.local = true } }

// WithPrefetch sets how many batches a goroutine prepares ahead of the one in use, up to 1,024. The default is 2. With 0
// there is no such goroutine.
func WithPrefetch(batches int) Option { return func(s *settings) { s.prefetch = batches } }

// WithPartition is for a process that holds only the replicas from start up to stop, of the given number, as
// customdevice.Span and customdevice.Replicas say. It gets just
// the rows of each batch that parallel.Shard would give those. All processes see the same number of batches and the
// same cursors, and some batches may be empty.
func WithPartition(start, stop, replicas int) Option {
	return func(s *settings) { s.start, s.stop, s.replicas = start, stop, replicas }
}

func newSettings(batchSize int, options []Option) (settings, error) {
	s := settings{batchSize: batchSize, window: defaultWindow, prefetch: 2, stop: 1, replicas: 1, multiple: 1, workers: min(cores.Count(), maxWorkers)}
	option.Apply(&s, options)
	switch {
	case s.batchSize < 1 || s.window < 1:
		return s, invalid.Argument("the batch size is %d and the shuffle window %d; both must be positive", s.batchSize, s.window)
	case s.window != defaultWindow && !s.shuffled:
		return s, invalid.Argument("there is a shuffle window, but no shuffle; add dataset.WithShuffle")
	case s.prefetch < 0 || s.prefetch > maxPrefetch:
		return s, invalid.Argument("cannot prefetch %d batches; choose from 0 to %d", s.prefetch, maxPrefetch)
	case s.start < 0 || s.start >= s.stop || s.stop > s.replicas:
		return s, invalid.Argument("replicas %d up to %d are no part of %d; count them from 0", s.start, s.stop, s.replicas)
	case s.workers < 1 || s.workers > maxWorkers:
		return s, invalid.Argument("cannot map on %d goroutines; choose from 1 to %d", s.workers, maxWorkers)
	case slices.ContainsFunc(s.maps, func(m seededMap) bool { return m.apply == nil }):
		return s, invalid.Argument("dataset.WithMap needs a function")
	}
	return s, s.checkPadding()
}

// own returns the rows of a batch that belong to this process.
func (s *settings) own(rows int) (start, stop int) {
	return even.Start(rows, s.replicas, s.start), even.Start(rows, s.replicas, s.stop)
}

func (s *settings) partial() bool { return s.local || s.stop-s.start < s.replicas }

// orderName describes the shuffle, since a cursor means nothing in another.
func (s *settings) orderName() string {
	if !s.shuffled {
		return ""
	}
	return fmt.Sprintf("shuffled %d at a time with seed %d", s.window, s.seed)
}

// shuffle puts the count examples from first on in their order for the epoch. Cursors depend on it, so it never changes.
func (s *settings) shuffle(epoch, first, count int, swap func(i, j int)) {
	rand.New(rand.NewPCG(s.seed+uint64(first)*0x9e3779b97f4a7c15, uint64(epoch))).Shuffle(count, swap)
}
