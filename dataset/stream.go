package dataset

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"iter"

	"github.com/lockstep/lockstep/internal/invalid"
)

// A Reader gives one epoch's examples, one after another. It must give the same ones whenever that epoch is opened. If
// it is an [io.Closer], it is closed when the epoch ends.
type Reader interface {
	// Read returns the next example's fields, each as [tensor.From] takes it, or [io.EOF] after the last. They are
	// copied before it is called again. It must return when ctx ends. Under [WithMap] they may be any values.
	Read(ctx context.Context) ([]any, error)
}

// A Bookmarker is a [Reader] that can go straight to where it once was. Any other resumes by reading its way there.
type Bookmarker interface {
	// Bookmark returns the reader's place, such as an offset in a file.
	Bookmark() ([]byte, error)
	// Resume takes a reader that has just been opened to such a place.
	Resume(bookmark []byte) error
}

// A Stream is a [Source] of examples that come one at a time, in any number. It holds one window of them, and the
// batches that it has prefetched.
type Stream struct {
	settings
	open func(ctx context.Context, epoch int) (Reader, error)
}

// NewStream batches the examples of the readers that open returns. A field has one type and shape in all examples,
// unless it is padded: see [WithPadding].
func NewStream(open func(ctx context.Context, epoch int) (Reader, error), batchSize int, options ...Option) (*Stream, error) {
	s, err := newSettings(batchSize, options)
	if open == nil {
		err = invalid.Argument("a stream needs a function that opens a reader")
	}
	if err != nil {
		return nil, err
	}
	if !s.shuffled {
		s.window = batchSize
	}
	return &Stream{s, open}, nil
}

// Epoch implements [Source].
func (s *Stream) Epoch(ctx context.Context, from Cursor) iter.Seq2[Batch, error] {
	s = cmp.Or(s, &Stream{}) // which batches refuses
	return s.batches(ctx, from, func(ctx context.Context, emit func(Batch) bool) (err error) {
		reader, err := s.open(ctx, from.Epoch)
		if err == nil && reader == nil {
			err = invalid.Argument("the function returned no reader")
		}
		if err != nil {
			return fmt.Errorf("opening epoch %d: %w", from.Epoch, err)
		}
		if closer, ok := reader.(io.Closer); ok {
			defer func() {
				closeErr := closer.Close()
				if err == nil {
					err = closeErr
				}
			}()
		}
		b := &batcher{collator: s.newCollator(), reader: reader, epoch: from.Epoch}
		defer b.held.release()
		if err := b.seek(ctx, from); err != nil {
			return err
		}
		if s.maps != nil {
			return s.mapEpoch(ctx, from.Epoch, b.plan, emit)
		}
		for ring := s.newBufferRing(); ; {
			batch, more, err := b.batch(ctx, ring)
			if err != nil || !more || !emit(batch) {
				return err
			}
		}
	})
}

// A batcher makes the batches of one epoch of a stream. It reads a window of examples, and hands them out in that
// window's order. It belongs to the producer's goroutine, which alone calls the reader.
type batcher struct {
	*collator
	unmapped valueWindow // holds the examples in the collator's place, if there is a map
	reader   Reader
	epoch    int
	ended    bool

	first, count, used int    // examples before the window, in it, and handed out from it
	bookmark           []byte // of the window's start, after first as a varint
}

func (b *batcher) seek(ctx context.Context, to Cursor) error {
	first := to.Examples // without a bookmark, the window can begin right there, unless it is to be shuffled
	if b.shuffled {
		first -= first % b.window
	}
	bookmarker, ok := b.reader.(Bookmarker)
	if marked, n := binary.Uvarint(to.Bookmark); ok && n > 0 && marked <= uint64(first) {
		if err := bookmarker.Resume(to.Bookmark[n:]); err != nil {
			return fmt.Errorf("resuming at example %d: %w", marked, err)
		}
		b.first = int(marked)
	}
	for ; b.first < first; b.first++ {
		fields, err := b.read(ctx, b.first)
		if err != nil {
			return err
		}
		if fields == nil {
			return errPastTheEnd(to, b.first)
		}
	}
	if b.first == to.Examples { // so the first batch reads its own window
		return nil
	}
	if err := b.refill(ctx); err != nil {
		return err
	}
	b.used = to.Examples - b.first
	if b.used > b.count {
		return errPastTheEnd(to, b.first+b.count)
	}
	return nil
}

// read returns nil after the last example.
func (b *batcher) read(ctx context.Context, index int) ([]any, error) {
	if b.ended || ctx.Err() != nil {
		return nil, ctx.Err()
	}
	fields, err := b.reader.Read(ctx)
	b.ended = err == io.EOF //nolint:errorlint // a wrapped one is a failure, as in package io
	switch {
	case b.ended && len(fields) == 0:
		return nil, nil
	case b.ended || err == nil && len(fields) == 0:
		err = invalid.Argument("Read gave %d fields and the error %v; return either some fields, or none and io.EOF", len(fields), err)
	}
	if err != nil {
		return nil, fmt.Errorf("example %d: %w", index, err)
	}
	return fields, nil
}

func (b *batcher) refill(ctx context.Context) error {
	b.first, b.count, b.used = b.first+b.count, 0, 0
	if bookmarker, ok := b.reader.(Bookmarker); ok {
		position, err := bookmarker.Bookmark()
		if err != nil {
			return fmt.Errorf("marking example %d: %w", b.first, err)
		}
		b.bookmark = append(binary.AppendUvarint(nil, uint64(b.first)), position...)
	}
	for ; b.count < b.window; b.count++ {
		fields, err := b.read(ctx, b.first+b.count)
		if err != nil {
			return err
		}
		if fields == nil {
			break
		}
		if err := b.keep(fields); err != nil {
			return fmt.Errorf("example %d: %w", b.first+b.count, err)
		}
	}
	if b.shuffled {
		swap := b.held.swap
		if b.maps != nil {
			swap = b.unmapped.swap
		}
		b.shuffle(b.epoch, b.first, b.count, swap)
	}
	return nil
}

// keep puts the example that has just been read in the window.
func (b *batcher) keep(fields []any) error {
	if b.maps != nil {
		return b.unmapped.store(b.count, b.first+b.count, fields)
	}
	return b.store(b.count, fields)
}

// advance hands out the next batch's rows, as one run of each window that it spans. It returns how many there were.
func (b *batcher) advance(ctx context.Context, take func(first, rows int) error) (rows int, err error) {
	for rows < b.batchSize {
		if b.used == b.count && !b.ended {
			if err := b.refill(ctx); err != nil {
				return 0, err
			}
		}
		if b.used == b.count {
			break
		}
		taken := min(b.batchSize-rows, b.count-b.used)
		if err := take(b.used, taken); err != nil {
			return 0, err
		}
		b.used += taken
		rows += taken
	}
	if b.dropsShort && rows < b.batchSize {
		return 0, nil
	}
	return rows, nil
}

// header returns the batch that has just been handed out, without its fields.
func (b *batcher) header() Batch {
	return Batch{Next: Cursor{b.epoch, b.first + b.used, b.orderName(), b.bookmark}, Partial: b.partial(), Lossy: b.dropsShort}
}

func (b *batcher) batch(ctx context.Context, ring *bufferRing) (batch Batch, more bool, err error) {
	var data [][]byte
	rows, err := b.advance(ctx, func(first, rows int) error {
		if data == nil {
			data = ring.next(len(b.columns) + len(b.masks))
		}
		return b.gather(data, first, rows)
	})
	if rows == 0 {
		return batch, false, err
	}
	batch = b.header()
	start, stop := b.own(rows)
	return batch, true, b.finish(&batch, data, rows, start, stop)
}

// plan is batch for a stream that has a map.
func (b *batcher) plan(ctx context.Context) plan {
	var examples []example
	rows, err := b.advance(ctx, func(first, rows int) error {
		examples = append(examples, b.unmapped.examples[first:first+rows]...)
		return nil
	})
	if err != nil {
		return b.failed(examples, err)
	}
	return plan{header: b.header(), rows: rows, example: func(row int) example { return examples[row] }}
}

// failed returns the plan for a batch at which the reader failed. The examples before the failure are still mapped, since
// an error in one of those comes first. Those of a window that was to be shuffled have no place in the order yet.
func (b *batcher) failed(examples []example, err error) plan {
	if !b.shuffled {
		examples = append(examples, b.unmapped.examples[b.used:b.count]...)
	}
	return plan{rows: len(examples), example: func(row int) example { return examples[row] }, err: err}
}
