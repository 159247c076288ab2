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

// NewStream batches the examples of the readers that open returns. A field has one type and shape in all examples.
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
			defer func() { err = cmp.Or(err, closer.Close()) }()
		}
		p := &pass{settings: &s.settings, reader: reader, epoch: from.Epoch}
		defer p.held.release()
		if err := p.seek(ctx, from); err != nil {
			return err
		}
		for rack := s.newRack(); ; {
			if batch, more, err := p.batch(ctx, rack); err != nil || !more || !emit(batch) {
				return err
			}
		}
	})
}

// A pass is one epoch of a stream. It reads a window of examples, and hands them out in that window's order.
type pass struct {
	*settings
	reader  Reader
	epoch   int
	columns []column
	ended   bool
	example [][]byte // scratch, by field

	held               window
	first, count, used int    // examples before the window, in it, and handed out from it
	bookmark           []byte // of the window's start, after first as a varint
}

func (p *pass) seek(ctx context.Context, to Cursor) error {
	first := to.Examples // without a bookmark, the window can begin right there, unless it is to be shuffled
	if p.shuffled {
		first -= first % p.window
	}
	bookmarker, ok := p.reader.(Bookmarker)
	if marked, n := binary.Uvarint(to.Bookmark); ok && n > 0 && marked <= uint64(first) {
		if err := bookmarker.Resume(to.Bookmark[n:]); err != nil {
			return fmt.Errorf("resuming at example %d: %w", marked, err)
		}
		p.first = int(marked)
	}
	for ; p.first < first; p.first++ {
		if fields, err := p.read(ctx, p.first); err != nil || fields == nil {
			return cmp.Or(err, errPastTheEnd(to, p.first))
		}
	}
	if err := p.refill(ctx); err != nil {
		return err
	}
	if p.used = to.Examples - p.first; p.used > p.count {
		return errPastTheEnd(to, p.first+p.count)
	}
	return nil
}

// read returns nil after the last example.
func (p *pass) read(ctx context.Context, index int) ([]any, error) {
	if p.ended || ctx.Err() != nil {
		return nil, ctx.Err()
	}
	fields, err := p.reader.Read(ctx)
	switch p.ended = err == io.EOF; { //nolint:errorlint // a wrapped one is a failure, as in package io
	case p.ended && len(fields) == 0:
		return nil, nil
	case p.ended || err == nil && len(fields) == 0:
		err = invalid.Argument("Read gave %d fields and the error %v; return either some fields, or none and io.EOF", len(fields), err)
	}
	if err != nil {
		return nil, fmt.Errorf("example %d: %w", index, err)
	}
	return fields, nil
}

func (p *pass) refill(ctx context.Context) error {
	p.first, p.count, p.used = p.first+p.count, 0, 0
	if bookmarker, ok := p.reader.(Bookmarker); ok {
		place, err := bookmarker.Bookmark()
		if err != nil {
			return fmt.Errorf("marking example %d: %w", p.first, err)
		}
		p.bookmark = append(binary.AppendUvarint(nil, uint64(p.first)), place...)
	}
	for ; p.count < p.window; p.count++ {
		fields, err := p.read(ctx, p.first+p.count)
		if err != nil {
			return err
		}
		if fields == nil {
			break
		}
		if err := p.store(fields); err != nil {
			return fmt.Errorf("example %d: %w", p.first+p.count, err)
		}
	}
	if p.shuffled {
		p.shuffle(p.epoch, p.first, p.count, p.held.swap)
	}
	return nil
}

func (p *pass) store(fields []any) error {
	if p.columns != nil && len(fields) != len(p.columns) {
		return invalid.Argument("it has %d fields, and those before it %d; give all the same", len(fields), len(p.columns))
	}
	p.example = p.example[:0]
	for i, field := range fields {
		t, err := tensor.From(field)
		if err != nil {
			return fmt.Errorf("field %d: %w", i, err)
		}
		if i == len(p.columns) {
			p.columns = append(p.columns, column{t.DType(), t.Shape()})
		}
		if c := p.columns[i]; t.DType() != c.dtype || !t.Shape().Equal(c.shape) {
			return invalid.Argument("field %d is %v%v, but was %v%v before; pad or cut it to one shape", i, t.DType(), t.Shape(), c.dtype, c.shape)
		}
		p.example = append(p.example, t.Bytes())
	}
	return p.held.put(p.count, p.example)
}

func (p *pass) batch(ctx context.Context, rack *rack) (b Batch, more bool, err error) {
	var data [][]byte
	rows := 0
	for rows < p.batchSize {
		if p.used == p.count && !p.ended {
			if err := p.refill(ctx); err != nil {
				return b, false, err
			}
		}
		if p.used == p.count {
			break
		}
		if rows == 0 {
			data = rack.lend(len(p.columns))
		}
		taken := min(p.batchSize-rows, p.count-p.used)
		if err := grow(data, p.columns, taken); err != nil {
			return b, false, err
		}
		for index := p.used; index < p.used+taken; index++ {
			rest := p.held.row(index)
			for i, c := range p.columns {
				data[i] = append(data[i], rest[:c.size()]...)
				rest = rest[c.size():]
			}
		}
		p.used += taken
		rows += taken
	}
	if rows == 0 || p.dropsShort && rows < p.batchSize {
		return b, false, nil
	}
	b = Batch{tensorsOf(p.columns, data, rows), Cursor{p.epoch, p.first + p.used, p.orderName(), p.bookmark}, p.partial(), p.dropsShort}
	for i, field := range b.Fields {
		b.Fields[i], _ = field.Rows(p.own(rows)) // which lie within the batch
	}
	return b, true, nil
}
