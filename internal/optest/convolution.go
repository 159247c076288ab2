package optest

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A convolution is a geometry with the attributes that later revisions have gained.
type convolution struct {
	geometry
	groups   int   // 0 in the first revision
	dilation []int // nil before the third
}

func (c convolution) attrs() attrs {
	a := attrs{"stride": c.stride, "padding": c.padding}
	if c.groups > 0 {
		a["groups"] = c.groups
	}
	if c.dilation != nil {
		a["dilation"] = c.dilation
	}
	return a
}

func (c convolution) filters() []int {
	return []int{c.result[3], c.images[3] / max(c.groups, 1), c.size[0], c.size[1]}
}

// A revision is one of Conv2D and its gradients.
type revision struct {
	suffix   string
	cases    []convolution
	extremes func(*extremeList) []convolution
	options  []ops.WindowOption // that select it
}

func convolutionOps() (all []*Op) {
	var plain []convolution
	for _, g := range geometries() {
		plain = append(plain, convolution{geometry: g})
	}
	grouped := []convolution{
		{geometry{[]int{2, 4, 5, 11}, []int{2, 4, 3, 11}, []int{3, 3}, []int{1, 2}, []int{1, 1}}, 11, nil},
		{geometry{[]int{1, 5, 3, 6}, []int{1, 2, 3, 9}, []int{2, 1}, []int{2, 1}, []int{0, 0}}, 3, nil},
		{geometry{[]int{0, 2, 2, 2}, []int{0, 2, 2, 4}, []int{1, 1}, []int{1, 1}, []int{0, 0}}, 2, nil},
	}
	dilated := []convolution{
		{geometry{[]int{2, 5, 7, 3}, []int{2, 5, 3, 2}, []int{3, 2}, []int{1, 2}, []int{2, 1}}, 1, []int{2, 3}},
		{geometry{[]int{1, 3, 9, 5}, []int{1, 2, 3, 5}, []int{2, 3}, []int{1, 2}, []int{0, 0}}, 5, []int{1, 2}},
	}
	for _, r := range []revision{
		{"", plain, longConvolutions, nil},
		{".2", grouped, func(l *extremeList) []convolution {
			side := squareSide(l)
			return []convolution{grouped[0], pointwise([]int{1, side, side, 2}, 2, 2), whole([]int{1, side, side, 2}, 2)}
		}, []ops.WindowOption{ops.WithGroups(3)}},
		{".3", dilated, func(*extremeList) []convolution { return dilated }, []ops.WindowOption{ops.WithGroups(3), ops.WithDilation(1, 2)}},
	} {
		all = append(all, r.entries()...)
	}
	return append(all, transposedConvolution(dilated))
}

// longConvolutions have, among them, many terms in each sum of each of the three ops.
func longConvolutions(l *extremeList) []convolution {
	n, side := l.terms, squareSide(l)
	return []convolution{
		pointwise([]int{1, 1, 1, n}, 1, 0), pointwise([]int{1, 1, 1, 1}, n, 0), pointwise([]int{n, 1, 1, 1}, 1, 0),
		pointwise([]int{1, side, side, 1}, 1, 0), whole([]int{1, side, side, 1}, 0), {geometry: gapped()},
	}
}

func pointwise(images []int, outputs, groups int) convolution {
	return convolution{geometry{images, with(images, 3, outputs), []int{1, 1}, []int{1, 1}, []int{0, 0}}, groups, nil}
}

// whole has a window as large as the images.
func whole(images []int, groups int) convolution {
	return convolution{geometry{images, []int{images[0], 1, 1, images[3]}, images[1:3], []int{1, 1}, []int{0, 0}}, groups, nil}
}

func (r revision) entries() []*Op {
	entry := func(name string, reference func(call) Array, shapes func(convolution) (operands [][]int, result []int)) *Op {
		operands := func(c convolution, operand func(...int) Operand) (all []Operand) {
			in, _ := shapes(c)
			for _, shape := range in {
				all = append(all, operand(shape...))
			}
			return all
		}
		return &Op{
			Name: name + r.suffix, types: floats, reference: one(reference),
			cases: func(l *caseList) {
				for _, c := range r.cases {
					l.add(c.attrs(), Summed, operands(c, of)...)
				}
			},
			extremes: func(l *extremeList) {
				for _, c := range r.extremes(l) {
					// A long result has only short sums, which the other cases have too.
					if _, result := shapes(c); tensor.Shape(result).Len() <= 1024 {
						l.add(c.attrs(), operands(c, positives)...)
					}
				}
			},
		}
	}
	forward := entry("Conv2D", convolve, func(c convolution) ([][]int, []int) { return [][]int{c.images, c.filters()}, c.result })
	forward.Gradients = gradientOf(func(s scope, x, w handle) handle {
		images, filters := ops.ExpandDims(s, x, -1), ops.Reshape(s, w, 3, 1, 1, 2)
		if r.options != nil {
			images = ops.Concat(s, 3, images, ops.Tanh(s, images), ops.Neg(s, images))
		}
		return ops.Conv2D(s, images, filters, append(r.options, ops.WithStride(1, 2), ops.WithPadding(1))...)
	})
	return []*Op{
		forward,
		entry("Conv2DInputGradient", func(c call) Array { return spreadBack(c, with(c.in[2].Shape, 0, c.in[0].Shape[0])) },
			func(c convolution) ([][]int, []int) { return [][]int{c.result, c.filters(), c.noImages()}, c.images }),
		entry("Conv2DFilterGradient", filterGradient,
			func(c convolution) ([][]int, []int) { return [][]int{c.result, c.images, c.filters()}, c.filters() }),
	}
}

func transposedConvolution(cases []convolution) *Op {
	transposed := func(c convolution) attrs {
		a := c.attrs()
		a["output_padding"] = []int{0, c.stride[1] - 1}
		return a
	}
	return &Op{
		Name: "ConvTranspose2D", types: floats,
		reference: one(func(c call) Array {
			filters := c.in[1].Shape
			shape := with(c.in[0].Shape, 3, filters[1]*c.Int("groups"))
			for i := range 2 {
				last := (shape[1+i]-1)*c.Ints("stride")[i] + (filters[2+i]-1)*dilation(c, i)
				shape[1+i] = last + 1 - 2*c.Ints("padding")[i] + c.Ints("output_padding")[i]
			}
			return spreadBack(c, shape)
		}),
		cases: func(l *caseList) {
			for _, c := range cases {
				l.add(transposed(c), Summed, of(c.result...), of(c.filters()...))
			}
		},
		extremes: func(l *extremeList) {
			l.add(transposed(cases[0]), positives(cases[0].result...), positives(cases[0].filters()...))
		},
		Gradients: gradientOf(func(s scope, x, w handle) handle {
			return ops.ConvTranspose1D(s, x, ops.Reshape(s, w, 3, 1, 2), ops.WithStride(2), ops.WithOutputPadding(1))
		}),
	}
}

func convolve(c call) Array {
	x, w := c.in[0], c.in[1]
	return overTerms(c, x.Shape, w.Shape, with(slid(c, x.Shape, w.Shape[2:]), 3, w.Shape[0]), func(inX, inW, inY []int) ([]int, float64) {
		return inY, x.floatAt(inX...) * w.floatAt(inW...)
	})
}

func spreadBack(c call, images tensor.Shape) Array {
	g, w := c.in[0], c.in[1]
	return overTerms(c, images, w.Shape, images, func(inX, inW, inY []int) ([]int, float64) {
		return inX, g.floatAt(inY...) * w.floatAt(inW...)
	})
}

func filterGradient(c call) Array {
	g, x := c.in[0], c.in[1]
	return overTerms(c, x.Shape, c.in[2].Shape, c.in[2].Shape, func(inX, inW, inY []int) ([]int, float64) {
		return inW, g.floatAt(inY...) * x.floatAt(inX...)
	})
}

// overTerms visits the elements of images, filters and result that meet in a convolution, and sums what term says
// where it says.
func overTerms(c call, images, filters, shape tensor.Shape, term func(inX, inW, inY []int) ([]int, float64)) Array {
	sums := fill(tensor.Float64, shape, 0)
	Build(tensor.Bool, slices.Concat(slid(c, images, filters[2:])[:3], filters), func(index []int) uint64 {
		inY, inW := index[:4], index[3:]
		if inX := under(c, images, inY, inW[2:]...); inX != nil {
			group := inW[0] / (filters[0] / max(c.Int("groups"), 1))
			inX[3] = group*filters[1] + inW[1]
			sums.addAt(term(inX, inW, inY))
		}
		return 0
	})
	return cast(sums, c.in[0].DType)
}
