package kernel

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// With channels last, one row of a window is one run of memory. So a convolution is a product whose left operand is
// the image itself, read in a segment for each row of the filter, and nothing has to be unfolded.
//
// Filters that take only a part of the images' channels make as many groups, each with a run of the outputs.

// A filter has the shape [outputs, inputs, height, width].
type filter struct {
	data                           []byte
	outputs, inputs, height, width int
}

func filterOf(t *tensor.Tensor) filter {
	shape := t.Shape()
	return filter{t.Bytes(), shape[0], shape[1], shape[2], shape[3]}
}

func (f filter) taps() int { return f.height * f.width }

// from returns the elements of the given size, from one of a group's outputs on.
func (f filter) from(group, output, size int) []byte {
	return f.data[(group*f.outputs+output)*f.inputs*f.taps()*size:]
}

// setGroup takes a group's elements from the layout [height, width, inputs, outputs], whose last axis has so many bytes.
func (f filter) setGroup(ctx context.Context, group, size int, src []byte, row int) {
	const together = 16 // outputs, which share a line of src
	eachPiece(ctx, ceilDiv(f.outputs, together), f.outputs*f.inputs*f.taps(), func(index int) {
		first := index * together
		for tap := range f.taps() {
			dst, columns := f.from(group, first, size)[tap*size:], src[tap*f.inputs*row+first*size:]
			scatter(size, dst, f.inputs*f.taps(), f.taps(), columns, 1, row/size, min(together, f.outputs-first), f.inputs)
		}
	})
}

// Conv2D correlates the images x with the filters.
func Conv2D(ctx context.Context, out, x, filters *tensor.Tensor, window Window, epilogue Epilogue) error {
	return (&ConvCall{Out: out, X: x, Filters: filters, Window: window, Epilogue: epilogue}).Run(ctx)
}

// A ConvCall is a call of [Conv2D], with what a compiled graph can add to it.
type ConvCall struct {
	Out, X, Filters *tensor.Tensor
	Window          Window
	Epilogue        Epilogue
	Tail            Tail
	Packed          []byte // what Pack has made of the filters, for a call with the same PackedForm; or nil
}

// A Tail is what is done to each part of a convolution's result after its epilogue, while that is near the core.
type Tail struct {
	Addend     *tensor.Tensor // of the result's shape, or nil
	Activation *Op            // or nil
}

// apply works on so many bytes of the result, from an offset on.
func (t Tail) apply(w *workspace, result []byte, offset, bytes int) {
	const together = 8 << 10
	for stop := offset + bytes; offset < stop && (t.Addend != nil || t.Activation != nil); offset += together {
		part := result[offset:min(offset+together, stop)]
		if t.Addend != nil {
			Combine(Add, w.dtype, part, part, t.Addend.Bytes()[offset:][:len(part)])
		}
		if t.Activation != nil {
			w.inPlace(*t.Activation, part)
		}
	}
}

// applyToAll is for a result that has been computed without regard to its tail.
func (t Tail) applyToAll(ctx context.Context, out *tensor.Tensor) error {
	if t == (Tail{}) || out.Len() == 0 {
		return ctx.Err()
	}
	return inParts(ctx, out.DType(), out.Len(), out.Len()*elementCost, func(w *workspace, _, start, stop int) {
		t.apply(w, out.Bytes(), start*w.size, (stop-start)*w.size)
	})
}

// Run computes the result.
func (v *ConvCall) Run(ctx context.Context) error {
	if v.X.Len() == 0 || v.Out.Len() == 0 {
		return cmp.Or(v.Epilogue.ofNothing(ctx, v.Out), v.Tail.applyToAll(ctx, v.Out))
	}
	c := v.convolver()
	if c.suitsMatMul() {
		right := asMatrix(v.Filters, c.filter.inputs, true)
		right.Packed = v.Packed
		if err := MatMul(ctx, v.Out, asMatrix(v.X, c.filter.inputs, false), right, v.Epilogue); err != nil {
			return err
		}
		return v.Tail.applyToAll(ctx, v.Out)
	}
	shared := takeWorkspace(v.X.DType())
	defer shared.release()
	filters := v.packedFilters(ctx, shared, &c)
	if c.suitsWinograd(v.X.DType()) {
		if finite, err := winograd(ctx, c.whole.y, c.whole.x, filters, v.Window.Padding, v.Epilogue, v.Tail); finite || err != nil {
			return err
		}
	}
	f := forward{convolver: &c, panels: filters.panels, bias: shared.groupedBias(v.Epilogue), relu: v.Epilogue.Relu}
	f.mindBorder = v.Window.Padding != [2]int{} && !filters.finite && !AllFinite(ctx, v.Filters)
	if c.sections() > 1 {
		err := inParts(ctx, v.X.DType(), c.whole.x.count, c.cost(), func(w *workspace, _, start, stop int) {
			for index := 0; index < c.sections() && ctx.Err() == nil; index++ {
				f.convolve(ctx, w, c.section(index), start, stop)
			}
		})
		return cmp.Or(err, v.Tail.applyToAll(ctx, v.Out))
	}
	f.tail, f.result = v.Tail, v.Out.Bytes()
	if shared.tiler().ceilings && f.tail.Addend == nil && f.tail.Activation != nil && *f.tail.Activation == Relu6 {
		f.tail, f.relu6 = Tail{}, true
	}
	if bands := c.bands(ctx); bands > 1 {
		cores.Share(ctx, bands*c.whole.x.count, func(index int) {
			w := takeWorkspace(v.X.DType())
			defer w.release()
			f.convolveBand(ctx, w, c.section(0).band(index%bands, bands), index/bands)
		})
		return ctx.Err()
	}
	return inParts(ctx, v.X.DType(), c.whole.x.count, c.cost(), func(w *workspace, _, start, stop int) {
		f.convolve(ctx, w, c.section(0), start, stop)
	})
}

func (v *ConvCall) convolver() convolver { return newConvolver(v.X, v.Out, v.Filters, v.Window) }

// forward is what all parts of a convolution share.
type forward struct {
	*convolver
	panels, bias            []byte
	relu, relu6, mindBorder bool
	tail                    Tail // only for a section whose pixels have no gaps
	result                  []byte
}

// convolveBand computes a band of the ith image. A depthwise convolution takes about as long to copy pixels into a frame as to
// use them, so only the edges go through one.
func (f *forward) convolveBand(ctx context.Context, w *workspace, s section, i int) {
	const leastBytes = 96 << 10 // beside which five products cost no more than one
	if !f.depthwise || s.y.height*s.window.Stride[0]*s.x.row < leastBytes {
		f.convolve(ctx, w, s, i, i+1)
		return
	}
	rows := s.atBorders(0)
	columns := rows[1].atBorders(1)
	for _, part := range [...]section{rows[0], columns[1], columns[0], columns[2], rows[2]} {
		if part.y.height > 0 && part.y.width > 0 {
			f.convolve(ctx, w, part, i, i+1)
		}
	}
}

// convolve computes a section, for the images from start up to stop.
func (f *forward) convolve(ctx context.Context, w *workspace, s section, start, stop int) {
	frame, term := f.padded(w, s)
	filter, panel := f.filter, 2*w.tiler().vector
	p := product{
		width: filter.outputs * w.size, cRow: s.y.step, aRow: s.window.Stride[1] * frame.of.pixel,
		depth: filter.width * filter.inputs, aStep: term, segments: filter.height, aSegment: frame.row,
		cPlane: s.y.row, aPlane: s.window.Stride[0] * frame.row,
		bStep: panel, bPanel: filter.taps() * filter.inputs * panel, relu: f.relu, relu6: f.relu6, lanewise: f.depthwise, streaming: f.streaming(rowsStream),
	}
	for index := start * frame.patches; index < stop*frame.patches && ctx.Err() == nil; index++ {
		i, patch := frame.patch(index)
		p.planes, p.rows = patch.y.results, patch.x.results
		f.prefetchAfter(w, w.tilesOf(&p), s.x, s.y, i, &patch, 1)
		out := s.y.from(i, patch.top, patch.left)
		for group := range f.groups {
			frame.of = s.x.group(group, f.groups)
			p.c, p.a, p.b = out[group*p.width:], frame.show(i, &patch), f.panels[group*len(f.panels)/f.groups:]
			if f.bias != nil {
				p.bias = f.bias[group*p.width:]
			}
			w.computeOver(ctx, &p, patch.y, patch.x, f.mindBorder)
		}
		for row := 0; f.tail != (Tail{}) && row < patch.y.results; row++ {
			f.tail.apply(w, f.result, len(f.result)-len(out)+row*s.y.row, patch.x.results*s.y.pixel)
		}
	}
}

// eachPiece rearranges so many elements of some filters in pieces, on the cores that this is worth.
func eachPiece(ctx context.Context, pieces, elements int, rearrange func(index int)) {
	if threadsFor(ctx, elements*elementCost) > 1 {
		cores.Share(ctx, pieces, rearrange)
		return
	}
	for index := range pieces {
		rearrange(index)
	}
}

// groupedBias returns the epilogue's bias, readable in whole vectors from any element on, or nil.
func (w *workspace) groupedBias(e Epilogue) []byte {
	if e.Bias == nil {
		return nil
	}
	padded := w.area(forBias, len(e.Bias.Bytes())+w.tiler().vector)
	clear(padded[copy(padded, e.Bias.Bytes()):])
	return padded
}

// scatter copies a matrix of floats between any two layouts, whose steps are in elements.
func scatter(size int, dst []byte, dstRow, dstColumn int, src []byte, srcRow, srcColumn, rows, columns int) {
	if size == 4 {
		scatterOf(cast[uint32](dst), dstRow, dstColumn, cast[uint32](src), srcRow, srcColumn, rows, columns)
	} else {
		scatterOf(cast[uint64](dst), dstRow, dstColumn, cast[uint64](src), srcRow, srcColumn, rows, columns)
	}
}

func scatterOf[T any](dst []T, dstRow, dstColumn int, src []T, srcRow, srcColumn, rows, columns int) {
	for row := range rows {
		to, from := row*dstRow, row*srcRow
		for range columns {
			dst[to] = src[from]
			to, from = to+dstColumn, from+srcColumn
		}
	}
}
