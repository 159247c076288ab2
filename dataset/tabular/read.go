package tabular

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Read returns all the rows of the files: a *tensor.Tensor for each field, as dataset.NewTable takes them.
func (e *Encoder) Read(ctx context.Context, files *Files) ([]any, error) {
	return e.readAll(ctx, files, false)
}

func (e *Encoder) readAll(ctx context.Context, files *Files, learns bool) ([]any, error) {
	r, err := e.newReader(ctx, files, learns)
	if err != nil {
		return nil, err
	}
	blocks, err := r.gather(ctx)
	if err == nil && learns {
		err = r.conclude()
	}
	if err != nil {
		return nil, err
	}
	rows := blockRows*(len(blocks)-1) + r.rows
	tensors, rest := make([]any, len(e.fields)), make([][]byte, len(e.fields))
	for i, f := range e.fields {
		t, err := tensor.Zeros(f.dtype, slices.Concat([]int{rows}, r.shape(i))...)
		if err != nil {
			return nil, tensor.Errorf(tensor.ResourceExhausted, "field %d is too large, so read it as a stream: %w", i, err)
		}
		tensors[i], rest[i] = t, t.Bytes()
	}
	for _, block := range blocks {
		if rows == 0 || ctx.Err() != nil {
			break
		}
		r.rows = min(rows, blockRows)
		for i, c := range r.columns {
			c.values = block[i]
			c.renumber()
		}
		for i := range rest {
			size := len(rest[i]) / rows * r.rows
			r.encode(i, rest[i][:size])
			rest[i] = rest[i][size:]
		}
		rows -= r.rows
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return tensors, nil
}

const blockRows = 4096

// gather returns the values of each column for each block of rows, so that none is copied as the table grows. The last block
// has r.rows rows.
func (r *reader) gather(ctx context.Context) ([][]values, error) {
	var blocks [][]values
	var size int64
	take := func() {
		block := make([]values, len(r.columns))
		for i, c := range r.columns {
			block[i], size = c.values, size+8*int64(cap(c.words)+cap(c.ends))
			c.values = values{make([]int64, 0, len(c.words)), make([]int, 0, len(c.ends))}
		}
		blocks = append(blocks, block)
	}
	limit := machine.Memory() / 2
	err := r.scanner.each(ctx, func(cells []table.Cell) error {
		if r.rows == blockRows {
			take()
			r.rows = 0
		}
		if size > limit {
			return tensor.Errorf(tensor.ResourceExhausted, "the table's first %d rows take half of this machine's memory; read it as a stream", blockRows*len(blocks))
		}
		return r.add(cells)
	})
	take()
	return blocks, err
}

// A reader gathers rows in columns, and then encodes them. It belongs to one goroutine.
type reader struct {
	encoder *Encoder
	scanner *scanner
	columns []*column   // of all fields, in the order of the scanner's cells
	fields  [][]*column // the same, by field
	rows    int
	scratch []int64
}

// newReader returns a reader that has opened nothing yet. One that learns changes the encoder, which nobody else may have.
func (e *Encoder) newReader(ctx context.Context, files *Files, learns bool) (r *reader, err error) {
	if ctx == nil {
		return nil, invalid.Argument("the context is nil; pass context.Background() if there is no other")
	}
	if err := e.check(); err != nil {
		return nil, err
	}
	r = &reader{encoder: e}
	var names []string
	for _, f := range e.fields {
		first := len(r.columns)
		for i := range f.parts {
			r.columns = append(r.columns, newColumn(&f.parts[i], f.dtype, learns))
			names = append(names, f.parts[i].Column)
		}
		r.fields = append(r.fields, r.columns[first:])
	}
	r.scanner, err = newScanner(files, names)
	return r, err
}

func (r *reader) add(cells []table.Cell) error {
	for i, c := range r.columns {
		if err := c.add(&cells[i]); err != nil {
			return r.scanner.cellError(i, &cells[i], err)
		}
	}
	r.rows++
	return nil
}

func (r *reader) reset() {
	r.rows = 0
	for _, c := range r.columns {
		c.words, c.ends = c.words[:0], c.ends[:0]
	}
}

// shape returns that of one of a field's rows. Lists get the length of the longest, and at least 1.
func (r *reader) shape(field int) tensor.Shape {
	c := r.fields[field][0]
	if !c.ragged() {
		return r.encoder.fields[field].shape()
	}
	return tensor.Shape{max(c.longest, 1)}
}

// encode fills the memory of a field's tensor. It takes as many rows at a time as fit in the cache.
func (r *reader) encode(field int, data []byte) {
	if len(data) == 0 {
		return
	}
	dtype, wide := r.encoder.fields[field].dtype, tensor.Int64
	if dtype.IsFloat() {
		wide = tensor.Float64
	}
	const cachedElements = 4096
	width := len(data) / dtype.Size() / r.rows
	step := max(cachedElements/width, 1)
	for first := 0; first < r.rows; first += step {
		rows := min(step, r.rows-first)
		r.scratch = slices.Grow(r.scratch[:0], rows*width)[:rows*width]
		clear(r.scratch)
		start := 0
		for _, c := range r.fields[field] {
			c.encode(r.scratch[start:], width, first, rows)
			start += c.width()
		}
		size := rows * width * dtype.Size()
		kernel.Convert(dtype, data[:size], wide, memory.Bytes(r.scratch))
		data = data[size:]
	}
}
