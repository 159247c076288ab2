package kernel

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/tensor"
)

// Winograd's F(2×2, 3×3) gives a square of 2×2 results from the 4×4 pixels under it with 16 products for each pair of
// channels, where the definition takes 36. Pixels and filters are each transformed into 16 planes, each plane is a
// product of matrices, and a third transform gives the results. The transforms only add, subtract and halve, and no
// result takes a pixel from outside its window, so the error is about that of the definition.
//
// An infinity would turn into NaNs, and a sum of pixels may overflow. So a result that is not finite is computed again by
// the definition.

const (
	winogradPlanes = 16

	// These choose the method, and where its sums are cut. A change to any changes results.
	leastSquares     = 128      // in the batch, to be worth the filters' transform
	widestWinograd   = 2048     // in pixels, since a frame shows whole rows
	winogradElements = 48 << 10 // about the most of both sides' planes, which are to stay in the cache
)

// suitsWinograd asks for channels in whole vectors, of any width.
func (c *convolver) suitsWinograd(dtype tensor.DType) bool {
	window, y := c.whole.window, c.whole.y
	return dtype == tensor.Float32 && c.groups == 1 && !c.depthwise && c.filter.inputs%columnLanes == 0 && c.filter.outputs%columnLanes == 0 &&
		window.Size == [2]int{3, 3} && window.Stride == [2]int{1, 1} && window.Gaps == [2]int{} &&
		min(y.height, y.width) >= 4 && y.width <= widestWinograd && tilingOf(y).count() >= leastSquares &&
		!c.isOneNarrowImage()
}

// isOneNarrowImage reports whether the transforms would take longer than the products that they save.
func (c *convolver) isOneNarrowImage() bool {
	y := c.whole.y
	return y.count == 1 && tilingOf(y).count() <= 4*leastSquares && min(c.filter.inputs, c.filter.outputs) == columnLanes
}

// A tiling is the 2×2 squares that cover some results, counted row by row through all images.
type tiling struct{ images, down, across int }

func tilingOf(y images) tiling { return tiling{y.count, ceilDiv(y.height, 2), ceilDiv(y.width, 2)} }

func (s tiling) count() int { return s.images * s.down * s.across }

// A squareRun is some squares in one row.
type squareRun struct {
	image, row, column, count int
	done                      int // before it, of those that were asked for
}

// runs visits so many squares from the first on.
func (s tiling) runs(first, count int, visit func(squareRun)) {
	r := squareRun{image: first / s.across / s.down, row: first / s.across % s.down, column: first % s.across}
	for ; r.done < count; r.done += r.count {
		r.count = min(s.across-r.column, count-r.done)
		visit(r)
		r.row, r.column = r.row+1, 0
		if r.row == s.down {
			r.image, r.row = r.image+1, 0
		}
	}
}

// pixelsFrom returns the data of some images from about where a square lies on, for a prefetch.
func (s tiling) pixelsFrom(x images, square int) []byte {
	return after(x.data, square/s.across/s.down*x.image+2*(square/s.across%s.down)*x.row+4*(square%s.across)*x.pixel)
}

// planes are 16 matrices, each with a row of channels for each square.
type planes struct {
	data        []byte
	row, stride int // bytes from one row to the next, and from one plane to the next
}

func (w *workspace) planes(purpose, rows, row int) planes {
	stride := planeStride(rows, row)
	return planes{w.area(purpose, winogradPlanes*stride), row, stride}
}

// planeStride is an odd number of lines, so that the planes do not contend for a set of the cache.
func planeStride(rows, row int) int { return roundUp(rows*row, 2*cacheLine) + cacheLine }

func (p planes) nth(plane int) []byte { return p.data[plane*p.stride:] }

// from returns the 4×4 elements that each square has, from the given one on.
func (p planes) from(square int) squareView {
	return squareView{p.data[square*p.row:], 4 * p.stride, p.stride, p.row}
}

// A squareReader transforms the pixels of one square after another.
type squareReader struct {
	*workspace
	tiling
	frame frame
	kind  int    // of transform
	next  int    // the square after those that it has read
	patch int    // that the frame shows
	shown []byte // nil before the first
}

// squareReader takes the workspace's frame, and gives each square the pixels from so much padding before it on.
func (w *workspace) squareReader(kind int, of images, s tiling, padding [2]int) squareReader {
	side := len(transformMatrices[kind][0])
	y := overlap{results: s.down, terms: side, origin: -padding[0], resultStep: 2, termStep: 1, length: of.height}
	x := overlap{results: s.across, terms: side, origin: -padding[1], resultStep: 2, termStep: 1, length: of.width}
	pixels := max(cachedPatch/of.channels, 2*side*x.span()) // enough for whole rows
	return squareReader{workspace: w, tiling: s, frame: w.framedWithin(of, y, x, pixels, 0), kind: kind}
}

func (r *squareReader) read(into planes, first, count int) {
	f := &r.frame
	r.next = first + count
	r.runs(first, count, func(run squareRun) {
		if index := run.image*f.patches + run.row/f.down; r.shown == nil || index != r.patch {
			i, patch := f.patch(index)
			r.patch, r.shown = index, f.show(i, &patch)
		}
		pixels := r.shown[2*(run.row%f.down)*f.row+2*run.column*f.of.pixel:]
		r.transform(r.kind, into.from(run.done), squareView{pixels, f.row, f.of.pixel, 2 * f.of.pixel}, run.count, f.of.pixel)
	})
}

// upcoming returns the pixels that are next to be taken from memory: a patch ahead, if the frame copies them.
func (r *squareReader) upcoming() []byte {
	if r.frame.data == nil {
		return r.pixelsFrom(r.frame.of, r.next)
	}
	return r.pixelsFrom(r.frame.of, r.next+r.frame.down*r.across)
}

// scalePlanes applies the factors that the filters' transform leaves out.
func scalePlanes(data []byte, stride, size int) {
	factors := [4]float32{1, 0.5, -0.5, -1}
	for i := range winogradPlanes {
		plane, factor := data[i*stride:][:size], [1]float32{factors[i/4] * factors[i%4]}
		Combine(Mul, tensor.Float32, plane, plane, cast[byte](factor[:]))
	}
}

// winogradRows returns about how many squares to work on at a time.
func winogradRows(x, y images) int {
	return min(max(winogradElements/winogradPlanes/(x.channels+y.channels), 32), longestChain)
}

// filterPlanes shows the transformed filters of so many channels. Each row of a plane is a panel.
func (f packedFilters) filterPlanes(channels int) planes {
	return planes{f.transformed, channels * 2 * active.tilers[tensor.Float32].vector, len(f.transformed) / winogradPlanes}
}

// transformFilters makes the planes from the panels.
func transformFilters(ctx context.Context, f packedFilters, channels int) {
	filters := f.filterPlanes(channels)
	tap := filters.row
	eachPiece(ctx, len(f.panels)/(9*tap), len(f.panels)/tensor.Float32.Size(), func(index int) {
		w := takeWorkspace(tensor.Float32)
		defer w.release()
		into := filters.from(index)
		w.transform(fromFilter, into, squareView{f.panels[index*9*tap:], 3 * tap, tap, 0}, 1, tap)
		scalePlanes(into.data, filters.stride, tap)
	})
}

// winograd correlates x with filters whose panels have the depth [height, width, inputs]. It reports whether all results are
// finite, and they are rubbish if not.
func winograd(ctx context.Context, y, x images, packed packedFilters, padding [2]int, epilogue Epilogue, tail Tail) (finite bool, err error) {
	shared := takeWorkspace(tensor.Float32)
	defer shared.release()
	panel, height := 2*shared.tiler().vector, len(shared.tiler().wide)
	tap := x.channels * panel
	if packed.transformed == nil {
		packed.transformed = shared.planes(forRight, ceilDiv(y.pixel, panel), tap).data
		transformFilters(ctx, packed, x.channels)
	}
	filters := packed.filterPlanes(x.channels)
	var biases []byte // of a row of results
	if epilogue.Bias != nil {
		biases = shared.area(forBias, y.row)
		Fill(biases, epilogue.Bias.Bytes())
	}

	var flawed atomic.Bool
	all, rows := tilingOf(y), roundUp(winogradRows(x, y), height)
	cost := all.count() * winogradPlanes * x.channels * y.channels
	if blocks, threads := ceilDiv(all.count(), rows), threadsFor(ctx, cost); blocks < partsPerCore*threads { // so few must be shared evenly
		rows = max(ceilDiv(all.count(), roundUp(blocks, threads)), height)
	}
	err = inParts(ctx, tensor.Float32, ceilDiv(all.count(), rows), cost, func(w *workspace, _, start, stop int) {
		own := takeWorkspace(tensor.Float32) // w's areas are for its products
		defer own.release()
		reader, left, sums := own.squareReader(fromPixels, x, all, padding), own.planes(forRight, rows, x.pixel), own.planes(forPartials, rows, y.pixel)
		p := product{
			width: y.pixel, cRow: y.pixel, aRow: x.pixel, depth: x.channels, aStep: w.size, segments: 1, planes: 1, bStep: panel, bPanel: tap,
		}
		for first := start * rows; first < min(stop*rows, all.count()) && ctx.Err() == nil && !flawed.Load(); first += rows {
			p.rows = min(rows, all.count()-first)
			reader.read(left, first, p.rows)
			w.prefetch(winogradPlanes*w.tilesOf(&p), reader.upcoming(), 4*rows*x.pixel, all.pixelsFrom(y, first), 4*rows*y.pixel)
			for plane := range winogradPlanes {
				p.c, p.a, p.b = sums.nth(plane), left.nth(plane), filters.nth(plane)
				w.computeTall(ctx, &p)
			}
			all.runs(first, p.rows, func(run squareRun) {
				if !w.storeSquares(y, sums, run, biases, epilogue.Relu, tail) {
					flawed.Store(true)
				}
			})
		}
	})
	return !flawed.Load(), err
}

// storeSquares turns planes of sums into results, and reports whether those were finite before their epilogue.
func (w *workspace) storeSquares(y images, sums planes, run squareRun, biases []byte, relu bool, tail Tail) (finite bool) {
	out, whole := y.from(run.image, 2*run.row, 2*run.column), 2*run.count*y.pixel
	rows, length := min(y.height-2*run.row, 2), min(y.row-2*run.column*y.pixel, whole)
	if rows == 2 && length == whole {
		w.transform(toResults, squareView{out, y.row, y.pixel, 2 * y.pixel}, sums.from(run.done), run.count, y.pixel)
	} else {
		edge := w.area(forEdge, 2*whole)
		w.transform(toResults, squareView{edge, whole, y.pixel, 2 * y.pixel}, sums.from(run.done), run.count, y.pixel)
		copyRows(out, y.row, edge, whole, rows, length)
	}
	finite = w.finite(out, rows, length, y.row)
	for row := range rows {
		results := out[row*y.row:][:length]
		if biases != nil {
			Combine(Add, w.dtype, results, results, biases[:length])
		}
		if relu {
			w.inPlace(Relu, results)
		}
		tail.apply(w, y.data, len(y.data)-len(out)+row*y.row, length)
	}
	return finite
}

// winogradParts returns among how many partial gradients of the filters the squares are divided.
func (c *convolver) winogradParts() int {
	x, y := c.whole.x, c.whole.y
	return filterParts(ceilDiv(tilingOf(y).count(), 2*leastSquares), winogradPlanes*x.channels*y.pixel)
}

// winogradFilterGradient takes the steps of [winograd] backwards.
func (c *convolver) winogradFilterGradient(ctx context.Context) error {
	shared := takeWorkspace(tensor.Float32)
	defer shared.release()
	x, g, all := c.whole.x, c.whole.y, tilingOf(c.whole.y)
	planeSize, rows := x.channels*g.pixel, winogradRows(x, g)
	sumSize := winogradPlanes * planeSize
	parts := c.winogradParts()
	sums := shared.area(forPartials, parts*sumSize)

	err := inSoManyParts(ctx, tensor.Float32, all.count(), all.count()*sumSize/shared.size, parts, func(w *workspace, part, start, stop int) {
		forImages, forGradient := takeWorkspace(w.dtype), takeWorkspace(w.dtype) // each has one frame
		defer forImages.release()
		defer forGradient.release()
		pixels, left := forImages.squareReader(fromPixels, x, all, c.whole.window.Padding), forImages.planes(forRight, rows, x.pixel)
		results, right := forGradient.squareReader(fromResults, g, all, [2]int{}), forGradient.planes(forRight, rows, g.pixel)
		p := product{
			rows: x.channels, width: g.pixel, cRow: g.pixel, aRow: w.size, aStep: x.pixel, segments: 1, planes: 1,
			bStep: g.pixel, bPanel: 2 * w.tiler().vector,
		}
		forImages.sumRows(ctx, sums[part*sumSize:][:sumSize], ceilDiv(stop-start, longestChain), func(room []byte, chain int) []byte {
			begin := start + chain*longestChain
			for first, end := begin, min(begin+longestChain, stop); first < end && ctx.Err() == nil; first += rows {
				p.depth, p.accumulate = min(rows, end-first), first > begin
				pixels.read(left, first, p.depth)
				results.read(right, first, p.depth)
				w.prefetch(winogradPlanes*w.tilesOf(&p), pixels.upcoming(), 4*rows*x.pixel, results.upcoming(), 4*rows*g.pixel)
				for plane := range winogradPlanes {
					p.c, p.a, p.b = room[plane*planeSize:], left.nth(plane), right.nth(plane)
					w.computeInPieces(ctx, &p)
				}
			}
			return room
		})
	})
	if err != nil {
		return err
	}
	total, taps := sums[:sumSize], shared.area(forRight, 9*planeSize)
	for sum := range slices.Chunk(sums[sumSize:], sumSize) {
		Combine(Add, tensor.Float32, total, total, sum)
	}
	scalePlanes(total, planeSize, planeSize)
	for first := 0; first < planeSize; first += maxRun {
		shared.transform(toFilter, squareView{taps[first:], 3 * planeSize, planeSize, 0}, squareView{total[first:], 4 * planeSize, planeSize, 0}, 1, min(maxRun, planeSize-first))
	}
	c.filter.setGroup(ctx, 0, shared.size, taps, g.pixel)
	return nil
}
