package kernel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// With channels last, one row of a window is one run of memory. So a convolution is a product whose left operand is
// the image itself, read in a segment for each row of the filter, and nothing has to be unfolded.

// A filter has the shape [outputs, inputs, height, width].
type filter struct {
	data                           []byte
	outputs, inputs, height, width int
}

func filterOf(t *tensor.Tensor) filter {
	shape := t.Shape()
	return filter{t.Bytes(), shape[0], shape[1], shape[2], shape[3]}
}

// Conv2D correlates the images x with the filters.
func Conv2D(ctx context.Context, out, x, filters *tensor.Tensor, window Window, epilogue Epilogue) error {
	if x.Len() == 0 || out.Len() == 0 {
		return epilogue.ofNothing(ctx, out)
	}
	from, to, f := imagesOf(x), imagesOf(out), filterOf(filters)
	shared := takeWorkspace(x.DType())
	defer shared.release()
	size, panel, taps := shared.size, 2*shared.tiler().vector, f.height*f.width
	lanes, panelSize := panel/size, taps*f.inputs*panel
	packed := shared.area(forRight, ceilDiv(f.outputs, lanes)*panelSize)
	clear(packed)
	for output := range f.outputs {
		column := packed[output/lanes*panelSize+output%lanes*size:]
		scatter(size, column, lanes, f.inputs*lanes, f.data[output*f.inputs*taps*size:], taps, 1, f.inputs, taps)
	}
	bias := shared.paddedBias(epilogue)
	mindBorder := window.Padding != [2]int{} && !AllFinite(filters)

	return inParts(ctx, x.DType(), from.count, func(w *workspace, _, start, stop int) {
		frame := w.padded(from, window)
		clear(frame.data)
		p := product{
			rows: to.width, width: to.pixel, cRow: to.pixel, aRow: window.Stride[1] * from.pixel,
			depth: f.width * f.inputs, aStep: size, segments: f.height, aSegment: frame.row,
			planes: to.height, cPlane: to.row, aPlane: window.Stride[0] * frame.row,
			b: packed, bStep: panel, bPanel: panelSize, bias: bias, relu: epilogue.Relu,
		}
		for i := start; i < stop && ctx.Err() == nil; i++ {
			p.c, p.a = to.nth(i), frame.show(i)
			if mindBorder {
				w.computeInside(ctx, &p, window.overlap(0, from.height, to.height), window.overlap(1, from.width, to.width))
			} else {
				w.computeInPieces(ctx, &p)
			}
		}
	})
}

// Conv2DFilterGradient gives the gradient of the filters from that of Conv2D's result.
func Conv2DFilterGradient(ctx context.Context, out, gradient, x *tensor.Tensor, window Window) error {
	if x.Len() == 0 || gradient.Len() == 0 {
		clear(out.Bytes())
		return nil
	}
	// The result is far smaller than the gradient, and is not finite if the gradient is not.
	err := filterGradient(ctx, out, gradient, x, window, false)
	if err != nil || window.Padding == [2]int{} || AllFinite(out) {
		return err
	}
	return filterGradient(ctx, out, gradient, x, window, true)
}

func filterGradient(ctx context.Context, out, gradient, x *tensor.Tensor, window Window, mindBorder bool) error {
	from, g, f := imagesOf(x), imagesOf(gradient), filterOf(out)
	shared := takeWorkspace(x.DType())
	defer shared.release()
	// Each part sums its images' gradients as [height, width, inputs, outputs], with the last in whole vectors.
	size, taps, pixel := shared.size, f.height*f.width, roundUp(g.pixel, shared.tiler().vector)
	sumSize := taps * f.inputs * pixel
	sums := shared.area(forPartials, min(from.count, sharedParts)*sumSize)

	err := inParts(ctx, x.DType(), from.count, func(w *workspace, part, start, stop int) {
		overImages := takeWorkspace(w.dtype) // w's own partial sums are those within an image
		defer overImages.release()
		frame := w.padded(from, window)
		clear(frame.data)
		p := product{
			rows: f.width * f.inputs, width: pixel, cRow: pixel, aRow: size,
			depth: g.width, aStep: window.Stride[1] * from.pixel, segments: g.height, aSegment: window.Stride[0] * frame.row,
			planes: f.height, cPlane: f.width * f.inputs * pixel, aPlane: frame.row,
			bStep: g.pixel, bPanel: 2 * w.tiler().vector,
		}
		overImages.sumRows(ctx, sums[part*sumSize:][:sumSize], stop-start, func(room []byte, i int) []byte {
			// The lanes past a pixel's channels read the next pixels, and their sums are never used. At the end they
			// need a copy with room to spare.
			p.c, p.a, p.b = room, frame.show(start+i), g.data[(start+i)*g.height*g.row:]
			if readable := g.height*g.row + pixel - g.pixel; len(p.b) < readable {
				padded := w.area(forRight, readable)
				clear(padded[copy(padded, p.b):])
				p.b = padded
			}
			if mindBorder {
				w.computeInside(ctx, &p, window.overlap(0, from.height, g.height).transposed(), window.overlap(1, from.width, g.width).transposed())
			} else {
				w.computeInPieces(ctx, &p)
			}
			return room
		})
	})
	if err != nil {
		return err
	}
	total := sums[:sumSize]
	for sum := range slices.Chunk(sums[sumSize:], sumSize) {
		Combine(Add, x.DType(), total, total, sum)
	}
	for output := range f.outputs {
		scatter(size, f.data[output*f.inputs*taps*size:], taps, 1, total[output*size:], pixel/size, f.inputs*pixel/size, f.inputs, taps)
	}
	return nil
}

// A phase is every stride-th position along one axis of the input. Those all meet the same taps of the filter, so
// their gradient is an ordinary convolution with those taps, reversed.
type phase struct {
	first, count   int // of the input's positions
	firstTap, taps int
	origin         int // the first position of the gradient that the first of the input's takes; it may be negative
}

func phasesOf(length, size, stride, padding int) (phases []phase) {
	for first := range min(stride, length) {
		p := phase{first: first, count: ceilDiv(length-first, stride), firstTap: (first + padding) % stride}
		p.taps = ceilDiv(max(size-p.firstTap, 0), stride)
		if p.origin = (first+padding)/stride - (p.taps - 1); p.taps > 0 {
			phases = append(phases, p)
		}
	}
	return phases
}

// reach returns how far the phases read before the gradient's first position, and how many positions from there.
func reach(phases []phase) (before, length int) {
	for _, p := range phases {
		before, length = max(before, -p.origin), max(length, p.origin+p.count+p.taps-1)
	}
	return before, before + length
}

// Conv2DInputGradient gives the gradient of the images from that of Conv2D's result.
func Conv2DInputGradient(ctx context.Context, out, gradient, filters *tensor.Tensor, window Window) error {
	to, g, f := imagesOf(out), imagesOf(gradient), filterOf(filters)
	if gradient.Len() == 0 || window.Stride[0] > f.height || window.Stride[1] > f.width {
		clear(out.Bytes()) // some positions meet no tap
	}
	if gradient.Len() == 0 || out.Len() == 0 {
		return nil
	}
	rows := phasesOf(to.height, f.height, window.Stride[0], window.Padding[0])
	columns := phasesOf(to.width, f.width, window.Stride[1], window.Padding[1])
	top, height := reach(rows)
	left, width := reach(columns)
	shared := takeWorkspace(out.DType())
	defer shared.release()
	packed, panel := shared.packPhases(f, rows, columns, window), 2*shared.tiler().vector
	mindBorder := !AllFinite(filters)

	return inParts(ctx, out.DType(), to.count, func(w *workspace, _, start, stop int) {
		frame := w.framed(g, top, left, height, width)
		clear(frame.data)
		for i := start; i < stop && ctx.Err() == nil; i++ {
			shown, b := frame.show(i), packed
			for _, y := range rows {
				for _, x := range columns {
					p := product{
						c: to.nth(i)[y.first*to.row+x.first*to.pixel:], a: shown[(top+y.origin)*frame.row+(left+x.origin)*g.pixel:],
						rows: x.count, width: to.pixel, cRow: window.Stride[1] * to.pixel, aRow: g.pixel,
						depth: x.taps * f.outputs, aStep: w.size, segments: y.taps, aSegment: frame.row,
						planes: y.count, cPlane: window.Stride[0] * to.row, aPlane: frame.row,
						b: b, bStep: panel, bPanel: y.taps * x.taps * f.outputs * panel,
					}
					if mindBorder {
						w.computeInside(ctx, &p, y.overlap(g.height), x.overlap(g.width))
					} else {
						w.computeInPieces(ctx, &p)
					}
					b = b[ceilDiv(to.pixel, panel)*p.bPanel:]
				}
			}
		}
	})
}

// packPhases lays out each phase's taps in turn, as panels of inputs whose depth is [height, width, outputs].
func (w *workspace) packPhases(f filter, rows, columns []phase, window Window) []byte {
	panel, taps := 2*w.tiler().vector, f.height*f.width
	lanes := panel / w.size
	packed := w.area(forRight, ceilDiv(f.inputs, lanes)*taps*f.outputs*panel)
	clear(packed)
	rest := packed
	for _, y := range rows {
		for _, x := range columns {
			for first := 0; first < f.inputs; first += lanes {
				for i := y.taps*x.taps - 1; i >= 0; i-- {
					tap := (y.firstTap+i/x.taps*window.Stride[0])*f.width + x.firstTap + i%x.taps*window.Stride[1]
					scatter(w.size, rest, lanes, 1, f.data[(first*taps+tap)*w.size:], f.inputs*taps, taps, f.outputs, min(lanes, f.inputs-first))
					rest = rest[f.outputs*panel:]
				}
			}
		}
	}
	return packed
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
		for column := range columns {
			dst[row*dstRow+column*dstColumn] = src[row*srcRow+column*srcColumn]
		}
	}
}
