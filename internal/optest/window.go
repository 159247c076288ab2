package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

func windows() map[string]definition {
	return map[string]definition{
		"Conv2D": one(func(c call) Array {
			x, w := c.in[0], c.in[1]
			return overTerms(c, x.Shape, w.Shape, with(slid(c, x.Shape, w.Shape[2:]), 3, w.Shape[0]), func(inX, inW, inY []int) ([]int, float64) {
				return inY, x.floatAt(inX...) * w.floatAt(inW...)
			})
		}),
		"Conv2DInputGradient": one(func(c call) Array {
			g, w := c.in[0], c.in[1]
			images := with(c.in[2].Shape, 0, g.Shape[0])
			return overTerms(c, images, w.Shape, images, func(inX, inW, inY []int) ([]int, float64) {
				return inX, g.floatAt(inY...) * w.floatAt(inW...)
			})
		}),
		"Conv2DFilterGradient": one(func(c call) Array {
			g, x := c.in[0], c.in[1]
			return overTerms(c, x.Shape, c.in[2].Shape, c.in[2].Shape, func(inX, inW, inY []int) ([]int, float64) {
				return inW, g.floatAt(inY...) * x.floatAt(inX...)
			})
		}),
		"MaxPool2D": maxPool,
		"MaxPool2DGradient": one(func(c call) Array {
			return unpool(c, c.in[2], func(inY []int, tap int) float64 {
				return math.Float64frombits(pick(c.in[1].at(inY...) == uint64(tap), c.in[0].at(inY...), 0))
			})
		}),
		"AveragePool2D": one(func(c call) Array {
			x, size := c.in[0], tensor.Shape(c.Ints("size"))
			return floats(Array{DType: x.DType, Shape: slid(c, x.Shape, size)}, func(inY []int) (sum float64) {
				for tap := range size.Len() {
					if inX := under(c, x.Shape, inY, tap/size[1], tap%size[1]); inX != nil {
						sum += x.floatAt(inX...)
					}
				}
				return sum / float64(size.Len())
			})
		}),
		"AveragePool2DGradient": one(func(c call) Array {
			return unpool(c, c.in[1], func(inY []int, _ int) float64 {
				return c.in[0].floatAt(inY...) / float64(tensor.Shape(c.Ints("size")).Len())
			})
		}),
	}
}

func slid(c call, images tensor.Shape, size []int) tensor.Shape {
	shape := slices.Clone(images)
	for i := range 2 {
		shape[1+i] = 0
		for start := -c.Ints("padding")[i]; start+size[i] <= images[1+i]+c.Ints("padding")[i]; start += c.Ints("stride")[i] {
			shape[1+i]++
		}
	}
	return shape
}

// under returns the element of the images under one tap of a result's window, or nil if that is padding.
func under(c call, images tensor.Shape, inY []int, tap ...int) []int {
	inX := slices.Clone(inY)
	for i := range 2 {
		if inX[1+i] = inY[1+i]*c.Ints("stride")[i] - c.Ints("padding")[i] + tap[i]; inX[1+i] < 0 || inX[1+i] >= images[1+i] {
			return nil
		}
	}
	return inX
}

// overTerms visits the elements of images, filters and result that meet in a convolution, and sums what term says
// where it says.
func overTerms(c call, images, filters, shape tensor.Shape, term func(inX, inW, inY []int) ([]int, float64)) Array {
	sums := fill(tensor.Float64, shape, 0)
	Build(tensor.Bool, slices.Concat(slid(c, images, filters[2:])[:3], filters), func(index []int) uint64 {
		inY, inW := index[:4], index[3:]
		if inX := under(c, images, inY, inW[2:]...); inX != nil {
			inX[3] = inW[1]
			sums.addAt(term(inX, inW, inY))
		}
		return 0
	})
	return cast(sums, c.in[0].DType)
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
