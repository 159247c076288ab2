package kernel

import (
	"cmp"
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
	mindBorder := window.Padding != [2]int{} && !AllFinite(ctx, filters)

	return inParts(ctx, x.DType(), from.count, out.Len()*taps*f.inputs, func(w *workspace, _, start, stop int) {
		frame := w.padded(from, to, window)
		p := product{
			width: to.pixel, cRow: to.pixel, aRow: window.Stride[1] * from.pixel,
			depth: f.width * f.inputs, aStep: size, segments: f.height, aSegment: frame.row,
			cPlane: to.row, aPlane: window.Stride[0] * frame.row,
			b: packed, bStep: panel, bPanel: panelSize, bias: bias, relu: epilogue.Relu,
		}
		for index := start * frame.patches; index < stop*frame.patches && ctx.Err() == nil; index++ {
			i, patch := frame.patch(index)
			p.c, p.a, p.planes, p.rows = to.from(i, patch.top, patch.left), frame.show(i, &patch), patch.y.results, patch.x.results
			if mindBorder {
				w.computeInside(ctx, &p, patch.y, patch.x)
			} else {
				w.computeInPieces(ctx, &p)
			}
		}
	})
}

// These bound the partial gradients that are summed side by side, and their bytes. A change to either changes results.
const (
	filterSums    = 8
	maxFilterSums = 8 << 20
)

// Conv2DFilterGradient gives the gradient of the filters from that of Conv2D's result.
func Conv2DFilterGradient(ctx context.Context, out, gradient, x *tensor.Tensor, window Window) error {
	if x.Len() == 0 || gradient.Len() == 0 {
		clear(out.Bytes())
		return nil
	}
	// The result is far smaller than the gradient, and is not finite if the gradient is not.
	err := filterGradient(ctx, out, gradient, x, window, false)
	if err != nil || window.Padding == [2]int{} || AllFinite(ctx, out) {
		return cmp.Or(err, ctx.Err())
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
	parts := min(from.count, filterSums, max(maxFilterSums/len(f.data), 1))
	sums := shared.area(forPartials, parts*sumSize)

	err := inSoManyParts(ctx, x.DType(), from.count, gradient.Len()*taps*f.inputs, parts, func(w *workspace, part, start, stop int) {
		overPatches := takeWorkspace(w.dtype) // w's own partial sums are those within a patch
		defer overPatches.release()
		frame := w.padded(from, g, window)
		p := product{
			rows: f.width * f.inputs, width: pixel, cRow: pixel, aRow: size,
			aStep: window.Stride[1] * from.pixel, aSegment: window.Stride[0] * frame.row,
			planes: f.height, cPlane: f.width * f.inputs * pixel, aPlane: frame.row,
			bStep: g.pixel, bPanel: 2 * w.tiler().vector,
		}
		overPatches.sumRows(ctx, sums[part*sumSize:][:sumSize], (stop-start)*frame.patches, func(room []byte, index int) []byte {
			i, patch := frame.patch(start*frame.patches + index)
			p.c, p.a, p.b = room, frame.show(i, &patch), w.inOneRun(g, i, &patch, pixel-g.pixel)
			p.segments, p.depth = patch.y.results, patch.x.results
			if mindBorder {
				w.computeInside(ctx, &p, patch.y.transposed(), patch.x.transposed())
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

// inOneRun returns a patch of the ith image with its rows one after another, and spare bytes that may be read after
// them: the lanes past a pixel's channels read the next pixels, and their sums are never used.
func (w *workspace) inOneRun(of images, i int, p *patch, spare int) []byte {
	pixels, row := of.data[(i*of.height+p.top)*of.row+p.left*of.pixel:], p.x.results*of.pixel
	size := p.y.results * row
	if row == of.row && len(pixels) >= size+spare {
		return pixels
	}
	run := w.area(forRight, size+spare)
	copyRows(run, row, pixels, of.row, p.y.results, row)
	clear(run[size:])
	return run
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

// reach describes how all phases together slide over a gradient of the given length.
func reach(phases []phase, length int) overlap {
	all, stop := phases[0].overlap(length), 0
	for _, p := range phases {
		all.results, all.origin, stop = max(all.results, p.count), min(all.origin, p.origin), max(stop, p.origin+p.taps)
	}
	all.terms = stop - all.origin
	return all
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
	if len(rows) == 0 || len(columns) == 0 {
		return nil
	}
	shared := takeWorkspace(out.DType())
	defer shared.release()
	packed, panel := shared.packPhases(f, rows, columns, window), 2*shared.tiler().vector
	mindBorder := !AllFinite(ctx, filters)

	return inParts(ctx, out.DType(), to.count, gradient.Len()*f.height*f.width*f.inputs, func(w *workspace, _, start, stop int) {
		frame := w.framed(g, reach(rows, g.height), reach(columns, g.width))
		for index := start * frame.patches; index < stop*frame.patches && ctx.Err() == nil; index++ {
			i, patch := frame.patch(index)
			shown, b := frame.show(i, &patch), packed
			for _, y := range rows {
				for _, x := range columns {
					down, across := y.overlap(g.height).part(patch.top, patch.y.results), x.overlap(g.width).part(patch.left, patch.x.results)
					p := product{
						rows: across.results, width: to.pixel, cRow: window.Stride[1] * to.pixel, aRow: g.pixel,
						depth: x.taps * f.outputs, aStep: w.size, segments: y.taps, aSegment: frame.row,
						planes: down.results, cPlane: window.Stride[0] * to.row, aPlane: frame.row,
						b: b, bStep: panel, bPanel: y.taps * x.taps * f.outputs * panel,
					}
					b = b[ceilDiv(to.pixel, panel)*p.bPanel:]
					if p.planes == 0 || p.rows == 0 { // a phase may be one shorter than the others
						continue
					}
					p.c = to.from(i, y.first+patch.top*window.Stride[0], x.first+patch.left*window.Stride[1])
					p.a = shown[(down.origin-patch.y.origin)*frame.row+(across.origin-patch.x.origin)*g.pixel:]
					if mindBorder {
						w.computeInside(ctx, &p, down, across)
					} else {
						w.computeInPieces(ctx, &p)
					}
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
