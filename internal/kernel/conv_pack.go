package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// With few images, laying out the filters takes as long as using them. So a device may keep what Pack makes.

// packedFilters are those of a convolution as its tiles read them.
type packedFilters struct {
	panels      []byte
	transformed []byte // Winograd's planes, or nil
	finite      bool   // they are known to be
}

// A PackedForm tells what has been packed for one use of a weight from what another needs.
type PackedForm struct {
	depth  int    // of a matrix
	filter [4]int // or else the shape of one group's filters
}

// FormOf returns the form that [Pack] makes of a factor.
func FormOf(b Factor) PackedForm { return PackedForm{depth: b.Shape[len(b.Shape)-2]} }

// PackedForm returns the form of the packed filters and their size, which is 0 if keeping them would gain little.
func (v *ConvCall) PackedForm() (form PackedForm, size int) {
	if v.X.Len() == 0 || v.Out.Len() == 0 {
		return form, 0
	}
	c := v.convolver()
	f := c.filter
	if c.suitsMatMul() {
		right := asMatrix(v.Filters, f.inputs, true)
		return FormOf(right), PackedSize(v.X.Len()/f.inputs, right)
	}
	panels, transformed := c.packedSizes(v.X.DType())
	return PackedForm{depth: transformed, filter: [4]int{f.outputs, f.inputs, f.height, f.width}}, cacheLine + panels + transformed
}

func (c *convolver) packedSizes(dtype tensor.DType) (panels, transformed int) {
	f, panel := c.filter, 2*active.tilers[dtype].vector
	count := ceilDiv(f.outputs*dtype.Size(), panel)
	if c.suitsWinograd(dtype) {
		transformed = winogradPlanes * planeStride(count, f.inputs*panel)
	}
	return c.groups * count * f.taps() * f.inputs * panel, transformed
}

// Pack fills memory of the size that PackedForm gives: with a line that says whether the filters are finite, their panels, and
// any planes.
func (v *ConvCall) Pack(ctx context.Context, packed []byte) error {
	c := v.convolver()
	if c.suitsMatMul() {
		return Pack(ctx, packed, asMatrix(v.Filters, c.filter.inputs, true))
	}
	packed[0] = 0
	if AllFinite(ctx, v.Filters) {
		packed[0] = 1
	}
	filters := c.filtersIn(packed, v.X.DType())
	packOutputs(ctx, v.X.DType(), filters.panels, c.filter, c.groups)
	if filters.transformed != nil {
		transformFilters(ctx, filters, c.whole.x.channels)
	}
	return ctx.Err()
}

func (c *convolver) filtersIn(packed []byte, dtype tensor.DType) packedFilters {
	panels, transformed := c.packedSizes(dtype)
	filters := packedFilters{panels: packed[cacheLine:][:panels], finite: packed[0] == 1}
	if transformed > 0 {
		filters.transformed = packed[cacheLine+panels:][:transformed]
	}
	return filters
}

// packedFilters returns those that have been kept, or else packs their panels in the workspace.
func (v *ConvCall) packedFilters(ctx context.Context, w *workspace, c *convolver) packedFilters {
	if v.Packed != nil {
		return c.filtersIn(v.Packed, w.dtype)
	}
	size, _ := c.packedSizes(w.dtype)
	panels := w.area(forRight, size)
	packOutputs(ctx, w.dtype, panels, c.filter, c.groups)
	return packedFilters{panels: panels}
}

// packOutputs lays out each group in turn, as panels of outputs whose depth is [height, width, inputs].
func packOutputs(ctx context.Context, dtype tensor.DType, packed []byte, f filter, groups int) {
	size := dtype.Size()
	lanes := 2 * active.tilers[dtype].vector / size
	panels, panelSize := ceilDiv(f.outputs, lanes), f.taps()*f.inputs*lanes*size
	eachPiece(ctx, groups*panels, len(packed)/size, func(index int) {
		group, first, panel := index/panels, index%panels*lanes, packed[index*panelSize:][:panelSize]
		outputs, elements := min(lanes, f.outputs-first), f.from(group, first, size)
		if outputs < lanes {
			clear(panel)
		}
		if f.taps() == 1 {
			transpose(size, panel, lanes, elements, f.inputs, outputs, f.inputs)
			return
		}
		for input := range f.inputs {
			transpose(size, panel[input*lanes*size:], f.inputs*lanes, elements[input*f.taps()*size:], f.inputs*f.taps(), outputs, f.taps())
		}
	})
}
