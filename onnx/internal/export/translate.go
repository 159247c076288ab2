package export

import (
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/tensor"
)

// A translation writes an op's nodes, and returns the names of its results. It may leave out those kept for the gradient.
type translation func(w *writer, c call) []string

// translations has one for each op that is not left to its decomposition.
var translations = sync.OnceValue(func() map[string]translation {
	all := map[string]translation{}
	for _, family := range []map[string]translation{elementwiseOps(), layoutOps(), reductionOps(), layerOps()} {
		maps.Copy(all, family)
	}
	return all
})

func one(f func(w *writer, c call) string) translation {
	return func(w *writer, c call) []string { return []string{f(w, c)} }
}

func as(kind string, a attributes) translation {
	return one(func(w *writer, c call) string { return w.with(kind, a, c.in...) })
}

// formula is for an op of numbers, which it gives f the means to write in the result's type.
func formula(f func(w *writer, in []string, number func(float64) string) string) translation {
	return one(func(w *writer, c call) string {
		return f(w, c.in, func(value float64) string { return w.scalar(w.typeOf(c.results[0]).DType, value) })
	})
}

// ofFloats is for an op that leaves integers as they are, and that ONNX does not define for them.
func ofFloats(translate translation) translation {
	return func(w *writer, c call) []string {
		if w.typeOf(c.results[0]).DType.IsFloat() {
			return translate(w, c)
		}
		return []string{w.node("Identity", c.in[0])}
	}
}

func elementwiseOps() map[string]translation {
	all := map[string]translation{
		"LessEqual": as("LessOrEqual", nil), "Maximum": as("Max", nil), "Minimum": as("Min", nil),
		"Fmod": as("Mod", attributes{"fmod": 1}), "GeluTanh": as("Gelu", attributes{"approximate": "tanh"}),
		"NotEqual": one(func(w *writer, c call) string { return w.node("Not", w.node("Equal", c.in...)) }),
		"Silu":     one(func(w *writer, c call) string { return w.node("Mul", c.in[0], w.node("Sigmoid", c.in[0])) }),
		"Cast":     one(func(w *writer, c call) string { return w.cast(c.in[0], c.attrs.DType("dtype")) }),
		"Relu6": formula(func(w *writer, in []string, number func(float64) string) string {
			return w.node("Clip", in[0], number(0), number(6))
		}),
		"Trunc": one(func(w *writer, c call) string {
			return w.node("Mul", w.node("Sign", c.in[0]), w.node("Floor", w.node("Abs", c.in[0])))
		}),
		// This form does not cancel near 0.
		"Expm1": formula(func(w *writer, in []string, number func(float64) string) string {
			return w.node("Mul", w.node("Tanh", w.node("Mul", in[0], number(0.5))), w.node("Add", w.node("Exp", in[0]), number(1)))
		}),
		// Near 0, the factor undoes the rounding of the sum.
		"Log1p": formula(func(w *writer, in []string, number func(float64) string) string {
			sum := w.node("Add", in[0], number(1))
			factor := w.node("Where", w.node("Less", in[0], number(1)), w.node("Div", in[0], w.node("Sub", sum, number(1))), number(1))
			return w.node("Where", w.node("Equal", sum, number(1)), in[0], w.node("Mul", w.node("Log", sum), factor))
		}),
		"Remainder": formula(func(w *writer, in []string, number func(float64) string) string {
			rest := w.with("Mod", attributes{"fmod": 1}, in...)
			opposed := w.node("Less", w.node("Mul", w.node("Sign", rest), w.node("Sign", in[1])), number(0))
			return w.node("Where", opposed, w.node("Add", rest, in[1]), rest)
		}),
		"Where": one(func(w *writer, c call) string {
			if w.typeOf(c.results[0]).DType == tensor.Bool { // for which onnxruntime has no Where
				return w.node("Or", w.node("And", c.in[0], c.in[1]), w.node("And", w.node("Not", c.in[0]), c.in[2]))
			}
			return w.node("Where", c.in...)
		}),
	}
	for _, name := range strings.Fields("Abs Add And Ceil Cos Div Equal Erf Exp Floor Gelu Less Log LogSoftmax Mul Neg Not Or Pow Relu Round Sigmoid Sin Softmax Softplus Sqrt Sub Tanh") {
		all[name] = as(name, nil)
	}
	for _, name := range []string{"Ceil", "Floor", "Round", "Trunc"} {
		all[name] = ofFloats(all[name])
	}
	return all
}

func layoutOps() map[string]translation {
	reshape := one(func(w *writer, c call) string { return w.reshape(c.in[0], c.results[0]) })
	broadcast := one(func(w *writer, c call) string { return w.expand(c.in[0], c.results[0]) })
	fill := one(func(w *writer, c call) string {
		return w.expand(w.scalar(w.typeOf(c.results[0]).DType, c.attrs.Float("value")), c.results[0])
	})
	along := func(kind string, more attributes) translation {
		return one(func(w *writer, c call) string {
			a := attributes{"axis": c.attrs.Int("axis")}
			maps.Copy(a, more)
			in := slices.Clone(c.in)
			if kind != "Concat" {
				in[1] = w.indices(c, 1)
			}
			if strings.HasPrefix(kind, "Scatter") {
				in[2] = w.expand(in[2], c.operands[1])
			}
			return w.with(kind, a, in...)
		})
	}
	return map[string]translation{
		"ReadVariable": one(func(w *writer, c call) string { return w.variable(c.attrs.Text("name")) }),
		"Const":        one(func(w *writer, c call) string { return w.constant(c.attrs.Tensor("value")) }),
		"Fill":         fill, "FillLike": fill, "Reshape": reshape, "ReshapeLike": reshape, "BroadcastTo": broadcast, "BroadcastLike": broadcast,
		"Iota": one(func(w *writer, c call) string {
			return w.node("Range", w.scalar(tensor.Int64, 0), w.number(w.dim(c.results[0], 0)), w.scalar(tensor.Int64, 1))
		}),
		"ExpandDims": one(func(w *writer, c call) string { return w.node("Unsqueeze", c.in[0], w.ints(c.attrs.Ints("axes")...)) }),
		"Transpose":  one(func(w *writer, c call) string { return w.transpose(c.in[0], c.attrs.Ints("order")...) }),
		"Tile":       one(func(w *writer, c call) string { return w.node("Tile", c.in[0], w.ints(c.attrs.Ints("repeats")...)) }),
		"Slice": one(func(w *writer, c call) string {
			bound := func(name string) string {
				return w.vector(w.fit(func(t *trace) int { return t.ops[c.index].attrs.Int(name) }))
			}
			return w.node("Slice", c.in[0], bound("start"), bound("stop"), w.ints(c.attrs.Int("axis")))
		}),
		"Subsample": one(func(w *writer, c call) string {
			return w.node("Slice", c.in[0], w.ints(0), w.ints(math.MaxInt), w.ints(c.attrs.Int("axis")), w.ints(c.attrs.Int("step")))
		}),
		"Flip": one(func(w *writer, c call) string {
			return w.node("Slice", c.in[0], w.ints(-1), w.ints(math.MinInt), w.ints(c.attrs.Int("axis")), w.ints(-1))
		}),
		"Split": func(w *writer, c call) []string {
			var lengths []length
			for _, part := range c.results {
				lengths = append(lengths, w.dim(part, c.attrs.Int("axis")))
			}
			return w.nodeN(len(lengths), "Split", attributes{"axis": c.attrs.Int("axis")}, c.in[0], w.vector(lengths...))
		},
		"Pad": one(func(w *writer, c call) string {
			return w.node("Pad", c.in[0], w.ints(c.attrs.Int("before"), c.attrs.Int("after")), "", w.ints(c.attrs.Int("axis")))
		}),
		"Triangle": one(func(w *writer, c call) string {
			return w.with("Trilu", attributes{"upper": c.attrs.Bool("upper")}, c.in[0], w.scalar(tensor.Int64, float64(c.attrs.Int("diagonal"))))
		}),
		"Concat": along("Concat", nil), "Gather": along("Gather", nil), "GatherElements": along("GatherElements", nil),
		"ScatterElements": along("ScatterElements", nil), "ScatterAddElements": along("ScatterElements", attributes{"reduction": "add"}),
		"ScatterAdd": one(func(w *writer, c call) string {
			axis, rank, more := w.axisOf(c), w.typeOf(c.operands[0]).Rank(), w.typeOf(c.operands[1]).Rank()
			rows := w.transpose(c.in[0], toFront(rank, axis, 1)...)
			updates := c.in[2]
			if axis > 0 && more > 0 {
				updates = w.transpose(updates, toFront(rank-1+more, axis, more)...)
			}
			sums := w.with("ScatterND", attributes{"reduction": "add"}, rows, w.node("Unsqueeze", w.indices(c, 1), w.ints(-1)), updates)
			return w.transpose(sums, array.Inverse(toFront(rank, axis, 1))...)
		}),
	}
}

// toFront returns the order that puts so many axes first, from the given one on.
func toFront(rank, axis, count int) []int {
	return slices.Concat(array.Axes(axis, axis+count), array.Axes(0, axis), array.Axes(axis+count, rank))
}

// axisOf returns the attribute "axis", as counted from the start.
func (w *writer) axisOf(c call) int {
	rank := w.typeOf(c.operands[0]).Rank()
	return (c.attrs.Int("axis") + rank) % rank
}

// indices returns an operand as int64s.
func (w *writer) indices(c call, operand int) string {
	if w.typeOf(c.operands[operand]).DType == tensor.Int64 {
		return c.in[operand]
	}
	return w.cast(c.in[operand], tensor.Int64)
}

func reductionOps() map[string]translation {
	reduce := func(kind string) translation {
		return one(func(w *writer, c call) string {
			return w.with(kind, attributes{"keepdims": 0}, c.in[0], w.ints(w.axesOf(c)...))
		})
	}
	return map[string]translation{
		"Sum": reduce("ReduceSum"), "Prod": reduce("ReduceProd"), "Max": reduce("ReduceMax"), "Min": reduce("ReduceMin"),
		"Count": one(func(w *writer, c call) string {
			count := w.fit(func(t *trace) int {
				count := 1
				for _, axis := range w.axesOf(c) {
					count *= t.types[c.operands[0]].Dim(axis)
				}
				return count
			})
			return w.cast(w.number(count), w.typeOf(c.results[0]).DType)
		}),
		"ArgMax": one(func(w *writer, c call) string {
			return w.with("ArgMax", attributes{"axis": w.axisOf(c), "keepdims": 0}, c.in[0])
		}),
		"ArgSort": one(func(w *writer, c call) string {
			count := w.vector(w.dim(c.results[0], w.axisOf(c)))
			return w.nodeN(2, "TopK", attributes{"axis": w.axisOf(c), "largest": c.attrs.Bool("descending")}, c.in[0], count)[1]
		}),
		"CumSum": one(func(w *writer, c call) string {
			return w.with("CumSum", attributes{"reverse": c.attrs.Bool("reverse")}, c.in[0], w.scalar(tensor.Int64, float64(w.axisOf(c))))
		}),
	}
}

// axesOf returns those of a reduction, counted from the start: onnxruntime passes over negative ones of an empty value.
func (w *writer) axesOf(c call) (axes []int) {
	rank := w.typeOf(c.operands[0]).Rank()
	for _, axis := range c.attrs.Ints("axes") {
		axes = append(axes, (axis+rank)%rank)
	}
	if axes == nil {
		return array.Axes(0, rank)
	}
	return axes
}
