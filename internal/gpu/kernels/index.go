package kernels

import (
	"math"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func gather(l *Launcher, c call) {
	x, indices := c.in[0], c.in[1]
	_, length, inner := split(x.Shape, c.attrs.Int("axis"))
	if l.checkIndices(indices, length, kernel.AxisIndex) {
		l.pick(c.out[0], x, indices, length, inner)
	}
}

func (l *Launcher) pick(out, x, indices Array, length, inner int) {
	l.each(out.Len(), variant{kernel: "gather"}, arguments{
		"out": out, "x": x, "size": x.DType.Size(), "indices": indices, "dtype": indices.DType,
		"count": out.Len(), "length": length, "picks": indices.Len(), "inner": inner,
	})
}

func scatterAdd(l *Launcher, c call) {
	out, indices, updates := c.out[0], c.in[1], c.in[2]
	outer, length, inner := split(out.Shape, c.attrs.Int("axis"))
	l.Assign(out, c.in[0])
	if !l.checkIndices(indices, length, kernel.AxisIndex) || out.Len() == 0 {
		return
	}
	most := math.MaxInt32 / 8 // more than a round has
	if out.DType.IsFloat() {
		most = kernel.MostPicks(indices.Len())
	}
	for first := 0; first < indices.Len(); first += kernel.RoundIndices {
		release, picks := l.scope(), min(kernel.RoundIndices, indices.Len()-first)
		keys := l.scratch(tensor.Uint64, picks)
		l.apply(kernel.Cast, keys, indices.from(first))
		places, order := l.sort(keys)
		l.each(outer*picks*inner, variant{kernel: "scatter_add", dtype: wrapping(out.DType)}, arguments{
			"out": out, "updates": updates.from(first * inner), "places": places, "order": order, "count": outer * picks * inner,
			"length": length, "picks": picks, "all_picks": indices.Len(), "inner": inner, "most": most,
		})
		release()
	}
}

// elementPlaces returns the place in the first operand of each of the indices in the second, or false if there are none.
func (l *Launcher) elementPlaces(c call) (Array, bool) {
	whole, indices := c.in[0], c.in[1]
	axis := (c.attrs.Int("axis") + len(whole.Shape)) % len(whole.Shape)
	if !l.checkIndices(indices, whole.Shape[axis], kernel.AxisIndex) {
		return Array{}, false
	}
	places, strides := l.scratch(tensor.Uint64, indices.Len()), layoutOf(whole).Strides
	stride := strides[axis]
	strides[axis] = 0
	newWalk(indices.Shape, strides).launches(maxAxes, func(part walk, done int, starts []int) {
		l.each(part.length(), variant{kernel: "element_places", wide: whole.Len() >= narrowLimit}, arguments{
			"places": places.from(done), "indices": indices.from(done), "dtype": indices.DType,
			"origin": starts[0], "limit": whole.Shape[axis], "stride": stride,
		}, part.arguments("strides"))
	})
	return places, true
}

func gatherElements(l *Launcher, c call) {
	if places, ok := l.elementPlaces(c); ok {
		l.pick(c.out[0], c.in[0], places, c.in[0].Len(), 1)
	}
}

func scatterElements(l *Launcher, c call) {
	l.scatter(c, variant{kernel: "scatter_elements"}, arguments{"size": c.out[0].DType.Size()})
}

func scatterAddElements(l *Launcher, c call) {
	dtype := c.out[0].DType
	_, length, _ := split(c.in[1].Shape, c.attrs.Int("axis"))
	l.scatter(c, variant{kernel: "scatter_add_elements", dtype: wrapping(dtype)},
		arguments{"compensates": dtype.IsFloat() && length > kernel.SequentialRows})
}

func (l *Launcher) scatter(c call, v variant, given arguments) {
	l.Assign(c.out[0], c.in[0])
	if unsorted, ok := l.elementPlaces(c); ok {
		places, order := l.sort(unsorted)
		l.each(places.Len(), v, given, arguments{"out": c.out[0], "updates": c.in[2], "places": places, "order": order, "picks": places.Len()})
	}
}
