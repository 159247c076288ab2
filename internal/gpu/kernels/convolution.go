package kernels

import (
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
)

// A convolution is one or either of its gradients. x and y are the images and the result, or their gradients.
type convolution struct {
	*kernel.Convolution
	x, y, filters           Array
	window                  kernel.Window
	groups, inputs, outputs int // the last two are those of a group
}

// newConvolution takes arrays that have elements.
func newConvolution(x, y, filters Array, window kernel.Window) convolution {
	inputs := filters.Shape[1]
	groups := x.Shape[3] / inputs
	return convolution{
		kernel.ConvolutionOf(x.DType, x.Shape, y.Shape, filters.Shape, window), x, y, filters, window, groups, inputs, filters.Shape[0] / groups,
	}
}

// pixelsOf returns the height and the width of some images.
func pixelsOf(images Array) [2]int { return [2]int(images.Shape[1:3]) }

// grouped returns the filters as [groups, outputs, inputs, taps].
func (c convolution) grouped() Array {
	return c.filters.as(c.groups, c.outputs, c.inputs, c.window.Size[0]*c.window.Size[1])
}

// windows returns the arguments of images.h for the convolution's own windows.
func (c convolution) windows() arguments {
	w := c.window
	return arguments{
		"x": c.x, "lengths": pixelsOf(c.x), "channels": c.inputs, "grid": pixelsOf(c.y), "taps": w.Size,
		"origin": [2]int{-w.Padding[0], -w.Padding[1]}, "step": w.Stride, "gap": [2]int{w.Gaps[0] + 1, w.Gaps[1] + 1},
	}
}

func conv2D(l *Launcher, c call) { l.Convolve(c.attrs, c.out[0], c.in[0], c.in[1], Epilogue{}) }

func (l *Launcher) convolve(out, x, filters Array, window kernel.Window, epilogue Epilogue) {
	if x.Len() == 0 || out.Len() == 0 {
		l.clear(out)
		l.finish(out, epilogue)
		return
	}
	c, size := newConvolution(x, out, filters, window), window.Size
	if c.IsProduct() {
		l.MatMul(out.as(out.Len()/c.outputs, c.outputs), asMatrix(x, c.inputs, false), asMatrix(filters, c.inputs, true), epilogue)
		return
	}
	packed := l.transposed(c.grouped(), 3, 2, 0, 1)
	p := &product{
		variant: variant{header: "convolution.h", dtype: x.DType},
		factors: []arguments{c.windows(), {
			"filters": packed, "first_tap": 0, "tap_step": [2]int{size[1], 1},
			"out_lengths": pixelsOf(out), "first": [2]int{}, "period": [2]int{1, 1},
		}},
		batches: c.groups, rows: out.Shape[:3].Len(), columns: c.outputs, depth: size[0] * size[1] * c.inputs,
		order: kernel.WindowOrder(size[0], size[1]*c.inputs), leftAlongDepth: true, out: out, epilogue: epilogue, biasStep: c.outputs,
	}
	if c.IsWinograd() {
		l.winograd(out, x, packed, false, window.Padding, epilogue)
		l.mend(p)
		return
	}
	l.multiply(p)
}

// A phase is every stride-th position along one axis of the images. Those all meet the same taps of the filter, so their
// gradient is a convolution with those taps, from the last to the first.
type phase struct {
	first, count           int // of the images' positions
	lastTap, taps, tapStep int
	origin, gap            int // of the positions of the result's gradient that the first position takes
}

func (c convolution) phases(axis int) (phases []phase) {
	length, stride, dilation := c.x.Shape[1+axis], c.window.Stride[axis], c.window.Gaps[axis]+1
	for first := range min(stride, length) {
		p := phase{first: first, count: ceilDiv(length-first, stride)}
		for tap := range c.window.Size[axis] {
			position := first + c.window.Padding[axis] - tap*dilation
			if position%stride != 0 {
				continue
			}
			if p.taps > 0 {
				p.tapStep, p.gap = p.lastTap-tap, p.origin-position/stride
			}
			p.lastTap, p.origin, p.taps = tap, position/stride, p.taps+1
		}
		phases = append(phases, p)
	}
	return phases
}

func imagesGradient(l *Launcher, op call) {
	out, outer, filters := op.out[0], op.in[0], op.in[1]
	if outer.Len() == 0 || out.Len() == 0 {
		l.clear(out)
		return
	}
	c := newConvolution(out, outer, filters, catalog.FilterWindow(op.attrs, filters.Shape))
	if c.IsProduct() {
		l.MatMul(out.as(out.Len()/c.inputs, c.inputs), asMatrix(outer, c.outputs, false), asMatrix(filters, c.inputs, false), Epilogue{})
		return
	}
	packed, rows, columns := l.transposed(c.grouped(), 3, 1, 0, 2), c.phases(0), c.phases(1)
	if c.IsWinograd() {
		l.winograd(out, outer, packed, true, [2]int{2 - c.window.Padding[0], 2 - c.window.Padding[1]}, Epilogue{})
		l.mend(c.phaseProduct(packed, rows[0], columns[0]))
		return
	}
	for _, y := range rows {
		for _, x := range columns {
			l.multiply(c.phaseProduct(packed, y, x))
		}
	}
}

// phaseProduct returns the images' gradient in a phase of each axis.
func (c convolution) phaseProduct(packed Array, y, x phase) *product {
	width := c.window.Size[1]
	return &product{
		variant: variant{header: "convolution.h", dtype: c.x.DType},
		factors: []arguments{{
			"x": c.y, "lengths": pixelsOf(c.y), "channels": c.outputs, "grid": [2]int{y.count, x.count},
			"taps": [2]int{y.taps, max(x.taps, 1)}, "origin": [2]int{y.origin, x.origin}, "step": [2]int{1, 1}, "gap": [2]int{y.gap, x.gap},
			"filters": packed, "first_tap": y.lastTap*width + x.lastTap, "tap_step": [2]int{y.tapStep * width, x.tapStep},
			"out_lengths": pixelsOf(c.x), "first": [2]int{y.first, x.first}, "period": c.window.Stride,
		}},
		batches: c.groups, rows: c.x.Shape[0] * y.count * x.count, columns: c.inputs, depth: y.taps * x.taps * c.outputs,
		order: kernel.WindowOrder(y.taps, x.taps*c.outputs), leftAlongDepth: true, out: c.x,
	}
}

func filtersGradient(l *Launcher, op call) {
	out, outer, x := op.out[0], op.in[0], op.in[1]
	if x.Len() == 0 || outer.Len() == 0 {
		l.clear(out)
		return
	}
	c := newConvolution(x, outer, out, catalog.FilterWindow(op.attrs, out.Shape))
	if c.IsProduct() {
		l.MatMul(out.as(c.outputs, c.inputs), asMatrix(outer, c.outputs, true), asMatrix(x, c.inputs, false), Epilogue{})
		return
	}
	own := arguments{"outer": outer, "row_step": 0, "column_step": 0}
	p := &product{
		variant: variant{header: "filter_gradient.h", dtype: x.DType}, factors: []arguments{c.windows(), own},
		batches: c.groups, rows: out.Shape[1:].Len(), columns: c.outputs, depth: outer.Shape[:3].Len(), out: out,
	}
	if c.IsWinograd() {
		l.winogradFiltersGradient(c)
		l.mend(p)
		return
	}
	p.order, own["row_step"], own["column_step"] = c.FilterOrder()
	l.multiply(p)
}

// mend computes by their definition those results of a product that have been left as NaN.
func (l *Launcher) mend(p *product) { l.each(p.results(), p.with("mend_all"), p.arguments(nil)...) }
