package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func rowNormOps() []*Op { return slices.Concat(rowNorm("RMSNorm", false), rowNorm("LayerNorm", true)) }

// rowNorm gives the entries of a norm and of its gradient.
func rowNorm(name string, centers bool) []*Op {
	epsilon := attrs{"epsilon": 0.01}
	shapes := []tensor.Shape{{3}, {0, 4}, {3, 0}, {2, 3, 37}, {131, 5}}
	vectors := func(vector Operand) []Operand { return slices.Repeat([]Operand{vector}, 1+int(fromBool(centers))) }
	norm := &Op{
		Name: name, types: floats, ExtremesFloor: 2e-6,
		reference: one(func(c call) Array {
			normal, _ := normalRows(c.in[0], c.Float("epsilon"), centers)
			return buildFloats(c.in[0], func(index []int) float64 {
				y := normal.floatAt(index...) * c.in[1].floatAt(index...)
				if centers {
					y += c.in[2].floatAt(index...)
				}
				return y
			})
		}),
		cases: func(l *caseList) {
			for _, shape := range shapes {
				l.add(epsilon, Summed, append([]Operand{of(shape...)}, vectors(of(shape[len(shape)-1]))...)...)
			}
		},
		extremes: func(l *extremeList) {
			for _, x := range []Operand{positives(1, l.terms), signed(31, 7)} {
				l.add(epsilon, append([]Operand{x}, vectors(indicesOf(tensor.Float32, 3, x.Shape[1]))...)...)
			}
		},
		Gradients: gradientOf(func(s scope, x, w handle) handle {
			if centers {
				return ops.LayerNorm(s, x, ops.Sum(s, w, 0), ops.Max(s, w, 0), 0.1)
			}
			return ops.RMSNorm(s, x, ops.Sum(s, w, 0), 0.1)
		}),
	}
	gradient := &Op{
		Name: name + "Gradient", types: floats, ExtremesFloor: 1e-4,
		reference: func(c call) []Array { return rowNormGradient(c, centers) },
		cases: func(l *caseList) {
			for _, shape := range shapes {
				l.add(epsilon, Summed, of(shape...), of(shape...), of(shape[len(shape)-1]))
			}
		},
		extremes: func(l *extremeList) {
			l.add(epsilon, indicesOf(tensor.Float32, 3, 31, 7), signed(31, 7), indicesOf(tensor.Float32, 3, 7))
		},
	}
	return []*Op{norm, gradient}
}

// normalRows returns x normalized in float64, and in each place what it was divided by.
func normalRows(x Array, epsilon float64, centers bool) (normal, deviations Array) {
	center := func(row []float64) {
		if !centers {
			return
		}
		for _, origin := range []func([]float64) float64{slices.Max[[]float64], meanOf} {
			by := origin(row)
			for i := range row {
				row[i] -= by
			}
		}
	}
	centered := byRow(x, center)
	deviations = byRow(centered, func(row []float64) {
		for i := range row {
			row[i] *= row[i]
		}
		copy(row, slices.Repeat([]float64{math.Sqrt(meanOf(row) + epsilon)}, len(row)))
	})
	return buildFloats(centered, func(index []int) float64 { return centered.floatAt(index...) / deviations.floatAt(index...) }), deviations
}

func meanOf(row []float64) (mean float64) {
	for _, x := range row {
		mean += x
	}
	return mean / float64(len(row))
}

// rowNormGradient goes through the whole Jacobian of each row.
func rowNormGradient(c call, centers bool) []Array {
	g, x, weight := c.in[0], c.in[1], c.in[2]
	normal, deviations := normalRows(x, c.Float("epsilon"), centers)
	width, last := len(weight.Elements), len(x.Shape)-1
	ofX := buildFloats(x, func(index []int) (sum float64) {
		for j := range width {
			other := with(index, last, j)
			jacobian := float64(fromBool(j == index[last])) - (float64(fromBool(centers))+normal.floatAt(index...)*normal.floatAt(other...))/float64(width)
			sum += g.floatAt(other...) * weight.Float(j) * jacobian / deviations.floatAt(index...)
		}
		return sum
	})
	ofWeight := buildFloats(weight, func(index []int) (sum float64) {
		for i := index[0]; i < len(x.Elements); i += width {
			sum += g.Float(i) * normal.Float(i)
		}
		return sum
	})
	return []Array{ofX, ofWeight}
}
