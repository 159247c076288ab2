package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/tensor"
)

// A dilated window that moves on by a multiple of its dilation meets the same lattice of pixels again. So the results fall
// into sections, each an ordinary convolution of one lattice. With a stride of 1 and a dilation of 2, the even results
// are the convolution of the even pixels, and the odd ones that of the odd.

// A section is a convolution whose window has no gaps. Its padding is what lies before the images: what lies after them
// follows from the number of results.
type section struct {
	x, y   images // the operand and the result
	window Window
}

// A convolver is a convolution or one of its gradients, in the terms that all three share.
type convolver struct {
	whole  section // but for the gaps in its window
	filter filter  // of the first group
	groups int

	// In a depthwise convolution each channel is a group with one output. A tile then takes a vector of channels where it
	// otherwise takes an element, and they all count as one group.
	depthwise bool
}

func newConvolver(x, y, filters *tensor.Tensor, window Window) convolver {
	return convolverOf(imagesOf(x), imagesOf(y), filterOf(filters), window)
}

func convolverOf(x, y images, f filter, window Window) convolver {
	c := convolver{whole: section{x, y, window}, filter: f}
	c.groups = c.whole.x.channels / c.filter.inputs
	if c.groups > 1 && c.filter.inputs == 1 && c.filter.outputs == c.groups {
		c.groups, c.depthwise = 1, true
	}
	c.filter.outputs /= c.groups
	if window.pointwise() {
		c.whole.x, c.whole.y = c.whole.x.inOneRow(), c.whole.y.inOneRow()
	}
	return c
}

func (window Window) pointwise() bool {
	return window.Size == [2]int{1, 1} && window.Stride == [2]int{1, 1} && window.Padding == [2]int{}
}

// suitsMatMul reports whether the convolution is a product of matrices whose filters are too large for the first-level cache.
// Then it pays to pack and to work in blocks. A change to it changes results.
func (c *convolver) suitsMatMul() bool {
	return c.whole.window.pointwise() && c.groups == 1 && !c.depthwise && c.filter.inputs*c.filter.outputs > 16<<10
}

// asMatrix shows the images or the filters of a pointwise convolution as a factor with so many columns, before it is transposed.
func asMatrix(t *tensor.Tensor, columns int, transposed bool) Factor {
	return FactorOf(View{t, Dense(tensor.Shape{t.Len() / columns, columns})}, transposed)
}

// period returns how far apart the results of a section lie along an axis, and the stride within it.
func (window Window) period(axis int) (period, stride int) {
	dilation := window.Gaps[axis] + 1
	common := gcd(dilation, window.Stride[axis])
	return dilation / common, window.Stride[axis] / common
}

func (c *convolver) sectionsAlong(axis int) int {
	period, _ := c.whole.window.period(axis)
	return min(period, [2]int{c.whole.y.height, c.whole.y.width}[axis])
}

func (c *convolver) sections() int { return c.sectionsAlong(0) * c.sectionsAlong(1) }

func (c *convolver) section(index int) section {
	s, window, across := c.whole, c.whole.window, c.sectionsAlong(1)
	for axis, first := range [2]int{index / across, index % across} {
		period, stride := window.period(axis)
		dilation, origin := window.Gaps[axis]+1, first*window.Stride[axis]-window.Padding[axis]
		padding := ceilDiv(max(-origin, 0), dilation)
		s.x, s.y = s.x.sampled(axis, origin+padding*dilation, dilation), s.y.sampled(axis, first, period)
		s.window.Stride[axis], s.window.Padding[axis], s.window.Gaps[axis] = stride, padding, 0
	}
	return s
}

// bands returns into how many each image is cut, so that a few keep all cores busy. A core then finds most of a layer's input
// where it left it. Filters that outweigh an image are better divided instead, which the products do.
func (c *convolver) bands(ctx context.Context) int {
	x, y := c.whole.x, c.whole.y
	if len(c.filter.data) > x.image+y.image && y.channels >= 8*columnLanes {
		return 1
	}
	return min(threadsFor(ctx, c.cost())/x.count, [2]int{y.height, y.width}[c.whole.longAxis()])
}

// longAxis is that of the rows, unless there is only one.
func (s section) longAxis() int {
	if s.y.height == 1 {
		return 1
	}
	return 0
}

// band returns one of so many parts of the results.
func (s section) band(index, bands int) section {
	axis := s.longAxis()
	length := [2]int{s.y.height, s.y.width}[axis]
	return s.part(axis, even.Start(length, bands, index), even.Start(length, bands, index+1))
}

// part returns the results from start up to stop along an axis.
func (s section) part(axis, start, stop int) section {
	length, step := &s.y.height, s.y.row
	if axis == 1 {
		length, step = &s.y.width, s.y.step
	}
	s.y.data, *length = after(s.y.data, start*step), stop-start
	s.window.Padding[axis] -= start * s.window.Stride[axis]
	return s
}

// atBorders cuts an axis into the results whose windows reach before the image, those that lie in it, and the rest.
func (s section) atBorders(axis int) [3]section {
	length, results := [2]int{s.x.height, s.x.width}[axis], [2]int{s.y.height, s.y.width}[axis]
	padding, stride := s.window.Padding[axis], s.window.Stride[axis]
	start := min(ceilDiv(max(padding, 0), stride), results)
	stop := min(max((length+padding-s.window.Size[axis]+stride)/stride, start), results)
	return [3]section{s.part(axis, 0, start), s.part(axis, start, stop), s.part(axis, stop, results)}
}

// terms returns the multiply-adds of the convolution, which each gradient has too.
func (c *convolver) terms() int {
	y := c.whole.y
	return y.count * y.height * y.width * y.channels * c.filter.inputs * c.filter.taps()
}

// cost is [convolver.terms], but that a depthwise tile has to load an operand for each.
func (c *convolver) cost() int {
	if c.depthwise {
		return 4 * c.terms()
	}
	return c.terms()
}

// streaming returns the given side if each image is one row of pixels that a product takes in order, as a sequence is.
func (c *convolver) streaming(side streaming) streaming {
	if c.whole.y.height == 1 && c.groups == 1 && c.whole.window.Gaps == [2]int{} {
		return side
	}
	return nothingStreams
}

// prefetchAfter has the tiles of a patch of the ith image ask for the rows of the next, if that will fit the cache. Each of
// the patch's rows stands for so many of y.
func (c *convolver) prefetchAfter(w *workspace, tiles int, x, y images, i int, p *patch, rows int) {
	const mostBytes = 256 << 10
	xBytes, yBytes := p.y.results*p.y.resultStep*x.row, p.y.results*rows*y.row
	if c.groups > 1 || c.whole.window.Gaps != [2]int{} || xBytes+yBytes > mostBytes {
		return
	}
	xFirst, yFirst := min(max(p.y.origin+p.y.span(), 0), x.height), min((p.top+p.y.results)*rows, y.height)
	w.prefetch(tiles, after(x.data, i*x.image+xFirst*x.row), xBytes, after(y.data, i*y.image+yFirst*y.row), yBytes)
}

// cachedPatch is about the most elements that a frame shows, where so little is done with each that they must stay in the
// cache. A change to it changes results.
const cachedPatch = 32 << 10

// frame returns one over the first group of some images. Its term is the bytes from one term of a product to the next.
func (c *convolver) frame(w *workspace, of images, y, x overlap) (_ frame, term int) {
	if !c.depthwise {
		return w.framedWithin(of.group(0, c.groups), y, x, c.patchPixels(of), 0), w.size
	}
	spare := roundUp(of.pixel, w.tiler().vector) - of.pixel
	return w.framedWithin(of, y, x, c.patchPixels(of), spare), of.pixel
}

// patchPixels returns about how many pixels of some images a frame shows at a time.
func (c *convolver) patchPixels(of images) int {
	if c.depthwise {
		return cachedPatch / of.channels
	}
	return patchPixels
}

// padded returns the frame that a section's window slides over.
func (c *convolver) padded(w *workspace, s section) (_ frame, term int) {
	return c.frame(w, s.x, s.window.overlap(0, s.x.height, s.y.height), s.window.overlap(1, s.x.width, s.y.width))
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
