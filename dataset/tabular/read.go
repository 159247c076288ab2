package tabular

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/dataset/internal/table"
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
	err = r.scanner.each(ctx, func(cells []table.Cell) error {
		if r.rows%growthRows == 0 && r.rows > 0 {
			if err := r.grow(); err != nil {
				return err
			}
		}
		return r.add(cells)
	})
	if err != nil {
		return nil, err
	}
	if learns {
		if err := r.conclude(); err != nil {
			return nil, err
		}
		for _, c := range r.columns {
			if c.hasVocabulary() {
				c.renumber()
			}
		}
	}
	tensors := make([]any, len(e.fields))
	for i, f := range e.fields {
		t, err := tensor.Zeros(f.dtype, slices.Concat([]int{r.rows}, r.shape(i))...)
		if err != nil {
			return nil, tensor.Errorf(tensor.ResourceExhausted, "field %d is too large, so read it as a stream: %w", i, err)
		}
		r.encode(i, t.Bytes())
		tensors[i] = t
	}
	return tensors, nil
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
		return nil, errNoFiles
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

const growthRows = 1024

// grow doubles the columns that the next rows would fill, which copies less than append would.
func (r *reader) grow() error {
	var size int64
	for _, c := range r.columns {
		size += 8 * int64(len(c.words))
	}
	if size > machine.Memory()/3 {
		return tensor.Errorf(tensor.ResourceExhausted, "the table's first %d rows take a third of this machine's memory; read it as a stream", r.rows)
	}
	for _, c := range r.columns {
		if cap(c.words)-len(c.words) < len(c.words)/r.rows*growthRows {
			c.words = append(make([]int64, 0, 2*len(c.words)), c.words...)
		}
	}
	return nil
}

// shape returns that of one of a field's rows. Lists get the length of the longest, and at least 1.
func (r *reader) shape(field int) tensor.Shape {
	c := r.fields[field][0]
	if !c.ragged() {
		return r.encoder.fields[field].shape()
	}
	longest := 1
	for row := range r.rows {
		longest = max(longest, len(c.row(row)))
	}
	return tensor.Shape{longest}
}

// encode fills the memory of a field's tensor. It goes by blocks of rows that fit in the cache.
func (r *reader) encode(field int, data []byte) {
	if len(data) == 0 {
		return
	}
	dtype, wide := r.encoder.fields[field].dtype, tensor.Int64
	if dtype.IsFloat() {
		wide = tensor.Float64
	}
	const blockElements = 4096
	width := len(data) / dtype.Size() / r.rows
	block := max(blockElements/width, 1)
	for first := 0; first < r.rows; first += block {
		rows := min(block, r.rows-first)
		r.scratch = slices.Grow(r.scratch[:0], rows*width)[:rows*width]
		clear(r.scratch)
		start := 0
		for _, c := range r.fields[field] {
			for row := range rows {
				c.encode(r.scratch[row*width+start:], first+row)
			}
			start += c.width()
		}
		size := rows * width * dtype.Size()
		kernel.Convert(dtype, data[:size], wide, memory.Bytes(r.scratch))
		data = data[size:]
	}
}
