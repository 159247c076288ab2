package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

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
	if gradient.Len() == 0 || window.Stride[0] > window.Size[0] || window.Stride[1] > window.Size[1] || window.Gaps != [2]int{} {
		clear(out.Bytes()) // some positions may meet no tap
	}
	if gradient.Len() == 0 || out.Len() == 0 {
		return nil
	}
	c := newConvolver(out, gradient, filters, window)
	f := c.filter
	if c.suitsMatMul() {
		return MatMul(ctx, out, asMatrix(gradient, f.outputs, false), asMatrix(filters, f.inputs, false), Epilogue{})
	}
	if c.depthwise {
		f.inputs, f.outputs = f.outputs, 1 // the channels are the result's lanes, as inputs otherwise are
	}
	shared := takeWorkspace(out.DType())
	defer shared.release()
	packed := shared.packPhases(ctx, f, c.groups, c.section(0).window.Stride)
	if c.suitsWinograd(out.DType()) { // whose one phase is a convolution with the filters reversed
		padding := [2]int{2 - window.Padding[0], 2 - window.Padding[1]}
		if finite, err := winograd(ctx, c.whole.x, c.whole.y, packedFilters{panels: packed.panels}, padding, Epilogue{}, Tail{}); finite || err != nil {
			return err
		}
	}
	mindBorder := !AllFinite(ctx, filters)

	return inParts(ctx, out.DType(), c.whole.x.count, c.cost(), func(w *workspace, _, start, stop int) {
		for index := 0; index < c.sections() && ctx.Err() == nil; index++ {
			c.spreadBack(ctx, w, c.section(index), &packed, start, stop, mindBorder)
		}
	})
}

// spreadBack computes a section's input gradient, for the images from start up to stop.
func (c *convolver) spreadBack(ctx context.Context, w *workspace, s section, f *packedPhases, start, stop int, mindBorder bool) {
	to, g, stride := s.x, s.y, s.window.Stride
	rows := phasesOf(to.height, f.height, stride[0], s.window.Padding[0])
	columns := phasesOf(to.width, f.width, stride[1], s.window.Padding[1])
	if len(rows) == 0 || len(columns) == 0 {
		return
	}
	frame, term := c.frame(w, g, reach(rows, g.height), reach(columns, g.width))
	p := product{
		width: f.inputs * w.size, cRow: stride[1] * to.step, aRow: frame.of.pixel, aStep: term, aSegment: frame.row,
		cPlane: stride[0] * to.row, aPlane: frame.row, bStep: 2 * w.tiler().vector, lanewise: c.depthwise, streaming: c.streaming(rowsStream),
	}
	for index := start * frame.patches * c.groups; index < stop*frame.patches*c.groups && ctx.Err() == nil; index++ {
		i, patch := frame.patch(index / c.groups)
		group := index % c.groups
		frame.of = g.group(group, c.groups)
		shown := frame.show(i, &patch)
		p.planes, p.rows = patch.y.results, patch.x.results
		c.prefetchAfter(w, len(rows)*len(columns)*w.tilesOf(&p), g, to, i, &patch, stride[0])
		for _, y := range rows {
			for _, x := range columns {
				down, across := y.overlap(g.height).part(patch.top, patch.y.results), x.overlap(g.width).part(patch.left, patch.x.results)
				if down.results == 0 || across.results == 0 { // a phase may be one shorter than the others
					continue
				}
				p.planes, p.rows, p.segments, p.depth = down.results, across.results, y.taps, x.taps*f.outputs
				p.c = to.from(i, y.first+patch.top*stride[0], x.first+patch.left*stride[1])[group*p.width:]
				p.a = shown[(down.origin-patch.y.origin)*frame.row+(across.origin-patch.x.origin)*frame.of.pixel:]
				p.b, p.bPanel = f.phase(group, y.firstTap, x.firstTap), p.segments*p.depth*p.bStep
				w.computeOver(ctx, &p, down, across, mindBorder)
			}
		}
	}
}

// packedPhases holds, for each group, the taps of each phase in turn, as panels of inputs whose depth is
// [height, width, outputs].
type packedPhases struct {
	filter
	stride  [2]int
	panels  []byte
	tapSize int // what each tap adds to its phase
}

// tapsFrom returns how many of so many taps lie a multiple of the stride after the given one, and how many belong to
// the phases before that.
func tapsFrom(first, size, stride int) (taps, before int) {
	return ceilDiv(size-first, stride), first*(size/stride) + min(first, size%stride)
}

// phase returns the panels of the phase that begins with the given tap.
func (f *packedPhases) phase(group, top, left int) []byte {
	rows, above := tapsFrom(top, f.height, f.stride[0])
	_, before := tapsFrom(left, f.width, f.stride[1])
	return f.panels[(group*f.taps()+above*f.width+rows*before)*f.tapSize:]
}

func (w *workspace) packPhases(ctx context.Context, f filter, groups int, stride [2]int) packedPhases {
	lanes, taps := 2*w.lanes(), f.taps()
	packed := packedPhases{filter: f, stride: stride, tapSize: roundUp(f.inputs, lanes) * f.outputs * w.size}
	packed.panels = w.area(forRight, groups*taps*packed.tapSize)
	panels, tapSize := ceilDiv(f.inputs, lanes), f.outputs*lanes*w.size
	eachPiece(ctx, groups*panels, len(packed.panels)/w.size, func(index int) {
		group, panel := index/panels, index%panels
		elements := f.from(group, 0, w.size)[panel*lanes*taps*w.size:]
		for tap := range taps {
			y, x := tap/f.width, tap%f.width
			rows, _ := tapsFrom(y%stride[0], f.height, stride[0])
			columns, _ := tapsFrom(x%stride[1], f.width, stride[1])
			reversed := (panel+1)*rows*columns - 1 - (y/stride[0]*columns + x/stride[1])
			into := packed.phase(group, y%stride[0], x%stride[1])[reversed*tapSize:][:tapSize]
			clear(into)
			scatter(w.size, into, lanes, 1, elements[tap*w.size:], f.inputs*taps, taps, f.outputs, min(lanes, f.inputs-panel*lanes))
		}
	})
	return packed
}
