package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func windowOps() []*Op { return slices.Concat(convolutionOps(), poolingOps()) }

func poolingOps() []*Op {
	return []*Op{
		{
			Name: "MaxPool2D", types: floats, reference: maxPool, extremes: poolingExtremes,
			cases: forGeometries(func(l *caseList, g geometry) { l.add(g.pooling(), Exact, spikesOf(g.images...)) }),
			Gradients: []Gradient{{FirstOrderOnly: true, Of: func(s scope, x, w handle) handle {
				return ops.MaxPool2D(s, ops.ExpandDims(s, ops.Mul(s, x, w), -1), 2, 2, ops.WithStride(1), ops.WithPadding(1))
			}}},
		},
		{
			Name: "MaxPool2DGradient", types: floats, NoGradientRule: true,
			reference: one(func(c call) Array {
				return unpool(c, c.in[2], func(inY []int, tap int) float64 {
					return math.Float64frombits(pick(c.in[1].at(inY...) == uint64(tap), c.in[0].at(inY...), 0))
				})
			}),
			cases: forGeometries(func(l *caseList, g geometry) {
				l.add(g.pooling(), Summed, spikesOf(g.pooled()...), g.chosenTaps(), of(g.noImages()...))
			}),
			extremes: func(l *extremeList) {
				g := gapped()
				l.add(g.pooling(), positives(g.pooled()...), g.chosenTaps(), positives(g.noImages()...))
			},
		},
		{
			Name: "AveragePool2D", types: floats, reference: one(averagePool), extremes: poolingExtremes,
			cases: forGeometries(func(l *caseList, g geometry) { l.add(g.pooling(), Summed, spikesOf(g.images...)) }),
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.AveragePool2D(s, ops.ExpandDims(s, ops.Mul(s, x, w), -1), 2, 3, ops.WithPadding(1))
			}),
		},
		{
			Name: "AveragePool2DGradient", types: floats,
			reference: one(func(c call) Array {
				return unpool(c, c.in[1], func(inY []int, _ int) float64 {
					return c.in[0].floatAt(inY...) / float64(tensor.Shape(c.Ints("size")).Len())
				})
			}),
			cases: forGeometries(func(l *caseList, g geometry) {
				l.add(g.pooling(), Summed, spikesOf(g.pooled()...), of(g.noImages()...))
			}),
			extremes: func(l *extremeList) {
				g := gapped()
				l.add(g.pooling(), positives(g.pooled()...), positives(g.noImages()...))
			},
		},
	}
}

// A geometry is a window over some images, with the shape of their convolution.
type geometry struct{ images, result, size, stride, padding []int }

func (g geometry) pooling() attrs {
	return attrs{"size": g.size, "stride": g.stride, "padding": g.padding}
}
func (g geometry) pooled() []int   { return with(g.result, 3, g.images[3]) }
func (g geometry) noImages() []int { return with(g.images, 0, 0) }

func (g geometry) chosenTaps() Operand {
	return indicesOf(tensor.Int32, uint64(g.size[0]*g.size[1]), g.pooled()...)
}

func forGeometries(addCase func(*caseList, geometry)) func(*caseList) {
	return func(l *caseList) {
		for _, g := range geometries() {
			addCase(l, g)
		}
	}
}

func geometries() []geometry {
	return []geometry{
		{[]int{2, 4, 5, 3}, []int{2, 4, 5, 5}, []int{3, 3}, []int{1, 1}, []int{1, 1}},
		{[]int{1, 7, 5, 9}, []int{1, 2, 3, 2}, []int{2, 3}, []int{3, 2}, []int{0, 1}},
		{[]int{1, 4, 6, 8}, []int{1, 2, 3, 1}, []int{2, 2}, []int{2, 2}, []int{0, 0}},
		{[]int{0, 2, 2, 1}, []int{0, 2, 2, 2}, []int{1, 1}, []int{1, 1}, []int{0, 0}},
	}
}

// gapped has windows that meet padding, and leave gaps between their columns.
func gapped() geometry {
	return geometry{[]int{2, 4, 8, 9}, []int{2, 4, 3, 9}, []int{3, 2}, []int{1, 3}, []int{1, 1}}
}

func squareSide(l *extremeList) int { return int(math.Sqrt(float64(l.terms))) }

func poolingExtremes(l *extremeList) {
	side, g := squareSide(l), gapped()
	l.add(attrs{"size": []int{side, side}, "stride": []int{1, 1}, "padding": []int{0, 0}}, positives(1, side, side, 1))
	l.add(g.pooling(), positives(g.images...))
}

func dilation(c call, axis int) int {
	if dilations := c.Ints("dilation"); dilations != nil {
		return dilations[axis]
	}
	return 1
}

func slid(c call, images tensor.Shape, size []int) tensor.Shape {
	shape := slices.Clone(images)
	for i := range 2 {
		shape[1+i] = 0
		for start := -c.Ints("padding")[i]; start+(size[i]-1)*dilation(c, i) < images[1+i]+c.Ints("padding")[i]; start += c.Ints("stride")[i] {
			shape[1+i]++
		}
	}
	return shape
}

// under returns the element of the images under one tap of a result's window, or nil if that is padding.
func under(c call, images tensor.Shape, inY []int, tap ...int) []int {
	inX := slices.Clone(inY)
	for i := range 2 {
		inX[1+i] = inY[1+i]*c.Ints("stride")[i] - c.Ints("padding")[i] + tap[i]*dilation(c, i)
		if inX[1+i] < 0 || inX[1+i] >= images[1+i] {
			return nil
		}
	}
	return inX
}

func (a Array) addAt(index []int, term float64) {
	a.Elements[a.offset(index)] = FromFloat(a.DType, a.floatAt(index...)+term)
}

func maxPool(c call) []Array {
	x, size := c.in[0], tensor.Shape(c.Ints("size"))
	at := func(inY []int, tap int) uint64 {
		return x.at(under(c, x.Shape, inY, tap/size[1], tap%size[1])...)
	}
	chosen := Build(tensor.Int32, slid(c, x.Shape, size), func(inY []int) uint64 {
		var inside []int
		for tap := range size.Len() {
			if under(c, x.Shape, inY, tap/size[1], tap%size[1]) != nil {
				inside = append(inside, tap)
			}
		}
		return uint64(inside[firstLargest(x.DType, len(inside), func(i int) uint64 { return at(inY, inside[i]) })])
	})
	return []Array{Build(x.DType, chosen.Shape, func(inY []int) uint64 { return at(inY, int(chosen.at(inY...))) }), chosen}
}

func averagePool(c call) Array {
	x, size := c.in[0], tensor.Shape(c.Ints("size"))
	return buildFloats(Array{DType: x.DType, Shape: slid(c, x.Shape, size)}, func(inY []int) (sum float64) {
		for tap := range size.Len() {
			if inX := under(c, x.Shape, inY, tap/size[1], tap%size[1]); inX != nil {
				sum += x.floatAt(inX...)
			}
		}
		return sum / float64(size.Len())
	})
}

// unpool adds to each element of the images its share from every window that covers it.
func unpool(c call, like Array, share func(inY []int, tap int) float64) Array {
	g, size := c.in[0], c.Ints("size")
	sums := fill(tensor.Float64, with(like.Shape, 0, g.Shape[0]), 0)
	Build(tensor.Bool, slices.Concat(g.Shape, size), func(index []int) uint64 {
		if inX := under(c, sums.Shape, index[:4], index[4:]...); inX != nil {
			sums.addAt(inX, share(index[:4], index[4]*size[1]+index[5]))
		}
		return 0
	})
	return cast(sums, g.DType)
}
