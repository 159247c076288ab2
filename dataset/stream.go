package dataset

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"iter"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Reader gives one epoch's examples, one after another. It must give the same ones whenever that epoch is opened. If
// it is an [io.Closer], it is closed when the epoch ends.
type Reader interface {
	// Read returns the next example's fields, each as [tensor.From] takes it, or [io.EOF] after the last. They are
	// copied before it is called again. It must return when ctx ends.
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
		b := &batcher{settings: &s.settings, reader: reader, epoch: from.Epoch, held: &evenWindow{}}
		if s.padding != nil {
			b.held = &raggedWindow{}
		}
		defer b.held.release()
		if err := b.seek(ctx, from); err != nil {
			return err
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
	*settings
	reader  Reader
	epoch   int
	columns []column // of the first example
	padder  *padder  // nil unless fields are padded
	ended   bool
	example [][]byte // scratch: the parts of a row

	held               window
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
		if err := b.store(fields); err != nil {
			return fmt.Errorf("example %d: %w", b.first+b.count, err)
		}
	}
	if b.shuffled {
		b.shuffle(b.epoch, b.first, b.count, b.held.swap)
	}
	return nil
}

func (b *batcher) store(fields []any) error {
	if b.columns == nil {
		if err := b.adopt(fields); err != nil {
			return err
		}
	}
	if len(fields) != len(b.columns) {
		return invalid.Argument("it has %d fields, and those before it %d; give all the same", len(fields), len(b.columns))
	}
	b.example = b.example[:0]
	for i, field := range fields {
		t, err := tensor.From(field)
		if err != nil {
			return fmt.Errorf("field %d: %w", i, err)
		}
		if b.padder.pads(i) {
			prefix, err := b.padder.prefix(i, t)
			if err != nil {
				return err
			}
			b.example = append(b.example, prefix)
		} else if c := b.columns[i]; t.DType() != c.dtype || !t.Shape().Equal(c.shape) {
			return invalid.Argument("field %d is %v%v, but was %v%v before; give it one shape, or let its length vary with dataset.WithPadding",
				i, t.DType(), t.Shape(), c.dtype, c.shape)
		}
		b.example = append(b.example, t.Bytes())
	}
	return b.put(b.example)
}

// adopt takes the fields' types and shapes from the first example.
func (b *batcher) adopt(fields []any) (err error) {
	for i, field := range fields {
		t, err := tensor.From(field)
		if err != nil {
			return fmt.Errorf("field %d: %w", i, err)
		}
		b.columns = append(b.columns, column{t.DType(), t.Shape()})
	}
	if b.padding != nil {
		b.padder, err = newPadder(b.settings, b.columns)
	}
	return err
}

// put makes the window's next row.
func (b *batcher) put(parts [][]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	rest, err := b.held.place(b.count, size)
	if err != nil {
		return tensor.Errorf(tensor.ResourceExhausted, "a window of %d examples is too large, so lower dataset.WithShuffleWindow or the batch size: %w", b.count+1, err)
	}
	for _, part := range parts {
		rest = rest[copy(rest, part):]
	}
	return nil
}

func (b *batcher) batch(ctx context.Context, ring *bufferRing) (batch Batch, more bool, err error) {
	var data [][]byte
	rows := 0
	for rows < b.batchSize {
		if b.used == b.count && !b.ended {
			if err := b.refill(ctx); err != nil {
				return batch, false, err
			}
		}
		if b.used == b.count {
			break
		}
		if rows == 0 {
			data = ring.next(len(b.columns) + len(b.masks))
		}
		taken := min(b.batchSize-rows, b.count-b.used)
		if err := b.gather(data, taken); err != nil {
			return batch, false, err
		}
		b.used += taken
		rows += taken
	}
	if rows == 0 || b.dropsShort && rows < b.batchSize {
		return batch, false, nil
	}
	batch = Batch{Next: Cursor{b.epoch, b.first + b.used, b.orderName(), b.bookmark}, Partial: b.partial(), Lossy: b.dropsShort}
	columns := b.columns
	if b.padder != nil { // before the rows are divided, so that all processes come to one length
		batch.Padding = b.padder.values
		columns, err = b.padder.finish(data)
		if err != nil {
			return Batch{}, false, err
		}
	}
	batch.Fields = tensorsOf(columns, data, rows)
	for i, field := range batch.Fields {
		batch.Fields[i], _ = field.Rows(b.own(rows)) // which lie within the batch
	}
	return batch, true, nil
}

// gather appends the window's next rows to a batch's data.
func (b *batcher) gather(data [][]byte, rows int) error {
	if b.padder != nil {
		for index := b.used; index < b.used+rows; index++ {
			if err := b.padder.gather(data, b.held.row(index)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := grow(data, b.columns, rows); err != nil {
		return err
	}
	for index := b.used; index < b.used+rows; index++ {
		rest := b.held.row(index)
		for i, c := range b.columns {
			data[i] = append(data[i], rest[:c.size()]...)
			rest = rest[c.size():]
		}
	}
	return nil
}
