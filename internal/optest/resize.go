package optest

import (
	"math"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func resizeOps() []*Op {
	resizing := func(axis, length int, mode string, alignCorners bool) attrs {
		return attrs{"axis": axis, "length": length, "mode": mode, "align_corners": alignCorners}
	}
	return []*Op{
		{
			Name:  "Resize",
			types: func(a attrs, dtype tensor.DType) bool { return a.Text("mode") == "nearest" || floats(a, dtype) },
			reference: one(func(c call) Array {
				x, axis := c.in[0], c.axis()
				return Build(x.DType, with(x.Shape, axis, c.Int("length")), func(index []int) uint64 {
					sources, weights := neighbours(c, x.Shape[axis], index[axis])
					if len(sources) == 1 {
						return x.at(with(index, axis, sources[0])...)
					}
					return FromFloat(x.DType, weights[0]*x.floatAt(with(index, axis, sources[0])...)+weights[1]*x.floatAt(with(index, axis, sources[1])...))
				})
			}),
			cases: func(l *caseList) {
				l.add(resizing(1, 7, "nearest", false), Exact, extremesOf(2, 3, 2))
				l.add(resizing(1, 7, "linear", false), Summed, of(2, 3, 11))
				l.add(resizing(-1, 4, "linear", true), Summed, of(2, 9))
			},
			extremes: func(l *extremeList) { l.add(resizing(0, 5, "linear", false), positives(3, l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle {
				return ops.ResizeNearest(s, ops.ResizeBilinear(s, ops.ExpandDims(s, x, -1), 3, 2), 2, 3)
			}),
		},
		{
			Name: "ResizeGradient", types: floats,
			reference: one(func(c call) Array {
				g, axis := c.in[0], c.axis()
				result := fill(tensor.Float64, c.in[1].Shape, 0)
				Build(g.DType, g.Shape, func(index []int) uint64 {
					sources, weights := neighbours(c, result.Shape[axis], index[axis])
					for i, source := range sources {
						place := result.offset(with(index, axis, source))
						result.Elements[place] = math.Float64bits(result.Float(place) + weights[i]*g.floatAt(index...))
					}
					return 0
				})
				return cast(result, g.DType)
			}),
			cases: func(l *caseList) {
				l.add(resizing(1, 3, "nearest", false), Summed, of(2, 3, 11), of(2, 7, 11))
				l.add(resizing(-1, 9, "linear", false), Summed, of(2, 9), of(2, 4))
			},
			extremes: func(l *extremeList) {
				l.add(resizing(0, l.elements, "linear", true), positives(l.elements), positives(2))
			},
		},
	}
}

// neighbours returns the positions on an axis of the given length that position i of its resized copy is made of, and
// their weights.
func neighbours(c call, length, i int) (sources []int, weights []float64) {
	from, to, place := float64(length), float64(c.Int("length")), float64(i)
	if c.Text("mode") == "nearest" {
		return []int{min(int(float32(place)*float32(from/to)), length-1)}, []float64{1}
	}
	rounded := func(x float64) float64 { return toFloat(c.in[0].DType, FromFloat(c.in[0].DType, x)) }
	switch {
	case !c.Bool("align_corners"):
		place = max(rounded(rounded((place+0.5)*rounded(from/to))-0.5), 0)
	case to > 1:
		place = rounded(place * rounded((from-1)/(to-1)))
	}
	whole, fraction := math.Modf(place)
	return []int{int(whole), min(int(whole)+1, length-1)}, []float64{1 - fraction, fraction}
}
