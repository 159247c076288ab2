package kernel

import (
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
	if x.Len() == 0 || out.Len() == 0 {
		return epilogue.ofNothing(ctx, out)
	}
	c := newConvolver(x, out, filters, window)
	if c.suitsMatMul() {
		return MatMul(ctx, out, asMatrix(x, c.filter.inputs, false), asMatrix(filters, c.filter.inputs, true), epilogue)
	}
	shared := takeWorkspace(x.DType())
	defer shared.release()
	f, panel := c.filter, 2*shared.tiler().vector
	packed, bias := shared.packOutputs(ctx, f, c.groups), shared.groupedBias(epilogue)
	if c.suitsWinograd(x.DType()) {
		if finite, err := winograd(ctx, c.whole.y, c.whole.x, packed, window.Padding, epilogue); finite || err != nil {
			return err
		}
	}
	mindBorder := window.Padding != [2]int{} && !AllFinite(ctx, filters)

	convolve := func(w *workspace, s section, start, stop int) {
		frame, term := c.padded(w, s)
		p := product{
			width: f.outputs * w.size, cRow: s.y.step, aRow: s.window.Stride[1] * frame.of.pixel,
			depth: f.width * f.inputs, aStep: term, segments: f.height, aSegment: frame.row,
			cPlane: s.y.row, aPlane: s.window.Stride[0] * frame.row,
			bStep: panel, bPanel: f.taps() * f.inputs * panel, relu: epilogue.Relu, lanewise: c.depthwise, streaming: c.streaming(rowsStream),
		}
		for index := start * frame.patches; index < stop*frame.patches && ctx.Err() == nil; index++ {
			i, patch := frame.patch(index)
			p.planes, p.rows = patch.y.results, patch.x.results
			c.prefetchAfter(w, w.tilesOf(&p), s.x, s.y, i, &patch, 1)
			for group := range c.groups {
				frame.of = s.x.group(group, c.groups)
				p.c, p.a, p.b = s.y.from(i, patch.top, patch.left)[group*p.width:], frame.show(i, &patch), packed[group*len(packed)/c.groups:]
				if bias != nil {
					p.bias = bias[group*p.width:]
				}
				w.computeOver(ctx, &p, patch.y, patch.x, mindBorder)
			}
		}
	}
	return inParts(ctx, x.DType(), c.whole.x.count, c.cost(), func(w *workspace, _, start, stop int) {
		for index := 0; index < c.sections() && ctx.Err() == nil; index++ {
			convolve(w, c.section(index), start, stop)
		}
	})
}

// packOutputs lays out each group in turn, as panels of outputs whose depth is [height, width, inputs].
func (w *workspace) packOutputs(ctx context.Context, f filter, groups int) []byte {
	lanes := 2 * w.lanes()
	panels, panelSize := ceilDiv(f.outputs, lanes), f.taps()*f.inputs*lanes*w.size
	packed := w.area(forRight, groups*panels*panelSize)
	eachPiece(ctx, groups*panels, len(packed)/w.size, func(index int) {
		group, first, panel := index/panels, index%panels*lanes, packed[index*panelSize:][:panelSize]
		clear(panel)
		for lane := range min(lanes, f.outputs-first) {
			scatter(w.size, panel[lane*w.size:], f.inputs*lanes, lanes, f.from(group, first+lane, w.size), 1, f.taps(), f.taps(), f.inputs)
		}
	})
	return packed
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
