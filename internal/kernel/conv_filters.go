package kernel

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// These bound the partial gradients that are summed side by side, and their bytes. A change to either changes results.
const (
	filterSums    = 8
	maxFilterSums = 8 << 20
)

// filterParts returns how many partial gradients of so many bytes are summed, if the work can be cut into at most so many.
func filterParts(most, bytes int) int { return min(most, filterSums, max(maxFilterSums/bytes, 1)) }

// Conv2DFilterGradient gives the gradient of the filters from that of Conv2D's result.
func Conv2DFilterGradient(ctx context.Context, out, gradient, x *tensor.Tensor, window Window) error {
	if x.Len() == 0 || gradient.Len() == 0 {
		clear(out.Bytes())
		return nil
	}
	// The result is far smaller than the gradient, and is not finite if the gradient is not.
	c := newConvolver(x, gradient, out, window)
	if c.suitsMatMul() {
		return MatMul(ctx, out, asMatrix(gradient, c.filter.outputs, true), asMatrix(x, c.filter.inputs, false), Epilogue{})
	}
	var err error
	if c.suitsWinograd(x.DType()) {
		err = c.winogradFilterGradient(ctx)
	} else if err = c.filterGradient(ctx, x.DType(), false); window.Padding == [2]int{} {
		return err
	}
	if err != nil || AllFinite(ctx, out) {
		return cmp.Or(err, ctx.Err())
	}
	return c.filterGradient(ctx, x.DType(), true)
}

func (c *convolver) filterGradient(ctx context.Context, dtype tensor.DType, mindBorder bool) error {
	shared := takeWorkspace(dtype)
	defer shared.release()
	// Each part sums its images' gradients as [groups, height, width, inputs, outputs], with the last in whole vectors.
	f, size, count := c.filter, shared.size, c.whole.x.count
	pixel := roundUp(f.outputs*size, shared.tiler().vector)
	groupSize := f.taps() * f.inputs * pixel
	sumSize, parts := c.groups*groupSize, filterParts(count, len(f.data))
	sums := shared.area(forPartials, parts*sumSize)

	sumPatches := func(w *workspace, sum []byte, s section, start, stop int) {
		overPatches := takeWorkspace(w.dtype) // w's own partial sums are those within a patch
		defer overPatches.release()
		frame, term := c.padded(w, s)
		p := product{
			rows: f.width * f.inputs, width: pixel, cRow: pixel, aRow: term,
			aStep: s.window.Stride[1] * frame.of.pixel, aSegment: s.window.Stride[0] * frame.row,
			planes: f.height, cPlane: f.width * f.inputs * pixel, aPlane: frame.row,
			bStep: f.outputs * size, bPanel: 2 * w.tiler().vector, lanewise: c.depthwise, streaming: c.streaming(depthStreams),
		}
		overPatches.sumRows(ctx, sum, (stop-start)*frame.patches, func(room []byte, index int) []byte {
			i, patch := frame.patch(start*frame.patches + index)
			p.segments, p.depth = patch.y.results, patch.x.results
			c.prefetchAfter(w, w.tilesOf(&p), s.x, s.y, i, &patch, 1)
			for group := range c.groups {
				frame.of = s.x.group(group, c.groups)
				p.c, p.a, p.b = room[group*groupSize:], frame.show(i, &patch), w.inOneRun(s.y.group(group, c.groups), i, &patch, pixel-p.bStep)
				w.computeOver(ctx, &p, patch.y.transposed(), patch.x.transposed(), mindBorder)
			}
			return room
		})
	}
	err := inSoManyParts(ctx, dtype, count, c.cost(), parts, func(w *workspace, part, start, stop int) {
		overSections := takeWorkspace(w.dtype)
		defer overSections.release()
		overSections.sumRows(ctx, sums[part*sumSize:][:sumSize], c.sections(), func(room []byte, index int) []byte {
			sumPatches(w, room, c.section(index), start, stop)
			return room
		})
	})
	if err != nil {
		return err
	}
	total := sums[:sumSize]
	for sum := range slices.Chunk(sums[sumSize:], sumSize) {
		Combine(Add, dtype, total, total, sum)
	}
	for group := range c.groups {
		f.setGroup(ctx, group, size, total[group*groupSize:], pixel)
	}
	return nil
}

// inOneRun returns a patch of the ith image with its rows one after another, and spare bytes that may be read after
// them: the lanes past a pixel's channels read the next pixels, and their sums are never used.
func (w *workspace) inOneRun(of images, i int, p *patch, spare int) []byte {
	pixels, row := of.from(i, p.top, p.left), p.x.results*of.pixel
	size := p.y.results * row
	if of.step == of.pixel && (row == of.row || p.y.results == 1) && len(pixels) >= size+spare {
		return pixels
	}
	run := w.area(forRight, size+spare)
	of.gather(run, row, pixels, p.y.results, p.x.results)
	clear(run[size:])
	return run
}
