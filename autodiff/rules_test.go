package autodiff_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type (
	scope  = *ops.Scope
	handle = ops.Handle
	// A function takes x, a sharded [rows,2,3], and w, a mirrored [2,3].
	function = func(s scope, x, w handle) handle
)

func positive(s scope, x handle) handle { return ops.Add(s, ops.Abs(s, x), ops.Scalar(s, x, 0.5)) }

func unary(op func(scope, handle) handle) function {
	return func(s scope, x, w handle) handle { return op(s, ops.Mul(s, x, w)) }
}

func reduced(reduction collective.Reduction) function {
	return func(s scope, x, w handle) handle { return parallel.AllReduce(s, even(s, x, w), reduction) }
}

// even gives every replica a different [2,3], even one that has no rows.
func even(s scope, x, w handle) handle {
	return ops.MulAdd(s, w, ops.Cast(s, parallel.DeviceIndex(s), tensor.Float64), ops.Sum(s, x, 0))
}

func last(s scope) int { return customdevice.Replicas(s.Device()) - 1 }

func functions(other customdevice.Device) map[string]function {
	return map[string]function{
		"Add": ops.Add, "Sub": ops.Sub, "Mul": ops.Mul, "Maximum": ops.Maximum, "Minimum": ops.Minimum,
		"Neg": unary(ops.Neg), "Abs": unary(ops.Abs), "Exp": unary(ops.Exp), "Tanh": unary(ops.Tanh), "Relu": unary(ops.ReLU),
		"Erf": unary(ops.Erf), "Sigmoid": unary(ops.Sigmoid), "Softplus": unary(ops.Softplus), "FlushDenormals": unary(ops.FlushDenormals),
		"Conv2D": func(s scope, x, w handle) handle {
			return ops.Conv2D(s, ops.ExpandDims(s, x, -1), ops.Reshape(s, w, 3, 1, 1, 2), ops.WithStride(1, 2), ops.WithPadding(1))
		},
		"MaxPool2D": unary(func(s scope, x handle) handle {
			return ops.MaxPool2D(s, ops.ExpandDims(s, x, -1), 2, 2, ops.WithStride(1), ops.WithPadding(1))
		}),
		"AveragePool2D": unary(func(s scope, x handle) handle {
			return ops.AveragePool2D(s, ops.ExpandDims(s, x, -1), 2, 3, ops.WithPadding(1))
		}),
		"Softmax": unary(ops.Softmax), "LogSoftmax": unary(ops.LogSoftmax),
		"Div":    func(s scope, x, w handle) handle { return ops.Div(s, x, positive(s, w)) },
		"Log":    func(s scope, x, _ handle) handle { return ops.Log(s, positive(s, x)) },
		"Sqrt":   func(s scope, x, _ handle) handle { return ops.Sqrt(s, positive(s, x)) },
		"MulAdd": func(s scope, x, w handle) handle { return ops.MulAdd(s, ops.Sum(s, w), x, ops.Slice(s, w, 1, 0, 1)) },
		"Where":  func(s scope, x, w handle) handle { return ops.Where(s, ops.Less(s, x, w), x, w) },
		"Cast":   func(s scope, x, _ handle) handle { return ops.Cast(s, x, tensor.Float64) },
		"Sum":    func(s scope, x, _ handle) handle { return ops.Sum(s, x, 0, -1) },
		"Mean":   func(s scope, x, _ handle) handle { return ops.Mean(s, x, 1) },
		"Max":    func(s scope, x, w handle) handle { return ops.Add(s, ops.Max(s, x, 1), ops.Max(s, w)) },
		"Min":    func(s scope, x, _ handle) handle { return ops.Min(s, x, -1) },

		"Reshape":       func(s scope, x, _ handle) handle { return ops.ExpandDims(s, ops.Reshape(s, x, -1, 2), 1) },
		"Transpose":     func(s scope, x, _ handle) handle { return ops.Transpose(s, x, 1, 2, 0) },
		"BroadcastTo":   func(s scope, _, w handle) handle { return ops.BroadcastTo(s, ops.ExpandDims(s, w, 1), 4, 2, 5, 3) },
		"BroadcastLike": func(s scope, x, w handle) handle { return ops.BroadcastLike(s, w, x) },
		"SumLike":       ops.SumLike,
		"Slice":         func(s scope, x, _ handle) handle { return ops.Slice(s, ops.Slice(s, x, 0, 0, ops.End), 2, -2, 2) },
		"Pad":           func(s scope, x, _ handle) handle { return ops.Pad(s, ops.Pad(s, x, 0, 1, 2), 1, 1, 0) },
		"Concat":        func(s scope, x, w handle) handle { return ops.Concat(s, 0, x, ops.ExpandDims(s, w, 0), x) },
		"Gather":        func(s scope, x, w handle) handle { return ops.Gather(s, w, 1, ops.ArgMax(s, x, 2)) },
		"ScatterAdd": func(s scope, x, w handle) handle {
			return ops.ScatterAdd(s, w, 0, ops.ArgMax(s, ops.Sum(s, x, 2), 1), ops.Sum(s, x, 1))
		},

		"MatMul":   func(s scope, x, w handle) handle { return ops.MatMul(s, x, ops.Transpose(s, w)) },
		"MatMul a": func(s scope, x, w handle) handle { return ops.MatMul(s, w, x, ops.TransposeA) },
		"MatMul b": func(s scope, x, w handle) handle { return ops.MatMul(s, ops.Reshape(s, x, -1, 3), w, ops.TransposeB) },
		"MatMul a b": func(s scope, x, w handle) handle {
			return ops.MatMul(s, x, ops.Transpose(s, w), ops.TransposeA, ops.TransposeB)
		},
		"CrossEntropy": func(s scope, x, w handle) handle { return ops.CrossEntropy(s, ops.Mul(s, x, w), ops.ArgMax(s, x, 2)) },

		"all-reduce sum": reduced(collective.Sum), "all-reduce mean": reduced(collective.Mean), "all-reduce product": reduced(collective.Product),
		"all-reduce min": reduced(collective.Min), "all-reduce max": reduced(collective.Max),
		"mean, used again": func(s scope, x, w handle) handle { return ops.Mul(s, x, parallel.Mean(s, ops.Mul(s, x, w))) },
		"Broadcast":        func(s scope, x, w handle) handle { return parallel.Broadcast(s, ops.Mul(s, w, ops.Sum(s, x, 0)), 0) },
		"Reduce":           func(s scope, x, w handle) handle { return parallel.Reduce(s, even(s, x, w), collective.Max, last(s)) },
		"ReduceScatter":    func(s scope, x, w handle) handle { return parallel.ReduceScatter(s, even(s, x, w), collective.Mean) },
		"Gather to a root": func(s scope, x, _ handle) handle { return parallel.Scatter(s, parallel.Gather(s, x, last(s)), last(s)) },
		"Gather scalars":   func(s scope, x, _ handle) handle { return parallel.Gather(s, ops.Sum(s, x), 0) },
		"Scatter":          func(s scope, x, w handle) handle { return parallel.Scatter(s, even(s, x, w), last(s)) },
		"Scatter mirrored": func(s scope, _, w handle) handle { return parallel.Scatter(s, w, 0) },
		"AllToAll":         unary(parallel.AllToAll),
		"Permute":          func(s scope, x, _ handle) handle { return parallel.Permute(s, x, collective.Shift(last(s)+1, 1)) },
		"AllGather":        unary(parallel.AllGather),
		"Copy": func(s scope, x, w handle) handle {
			return ops.Mul(s, x, parallel.Replicate(s, ops.Exp(s.On(other), w)))
		},
		"Unpack and Pack": func(s scope, x, w handle) handle {
			if driver.Widths(s.Device()) == nil {
				return ops.Copy(s, x)
			}
			parts := parallel.Unpack(s, ops.Mul(s, x, w))
			parts[0] = ops.Exp(s.On(other), parallel.Unpack(s, w)[1])
			return parallel.Pack(s, parts...)
		},
	}
}

func random(rng *rand.Rand, shape ...int) *tensor.Tensor {
	values := make([]float64, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = rng.NormFloat64()
	}
	return kit.Must(tensor.New(values, shape...))
}

func TestEveryRuleAgreesWithFiniteDifferencesToSecondOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	ragged, nested := kit.Parallel(t, 2), kit.Over(t, kit.Parallel(t, 2), kit.CPU(t, 2), kit.CPU(t, 3))
	x, w := testutil.Sharded{Data: random(rng, 3, 2, 3)}, random(rng, 2, 3)
	cases, ran, checked := functions(kit.CPU(t, 9)), 0, coverage{}
	ruled, stop := autodiff.WatchRules(checked.note)
	defer stop()
	for name, f := range cases {
		first := func(s scope, in []handle) handle { return f(s, in[0], in[1]) }
		second := func(s scope, in []handle) handle {
			tape := autodiff.Record(s)
			target := parallel.Sum(s, parallel.Vary(s, ops.Tanh(s, first(s, in))))
			result := in[0]
			for _, g := range autodiff.Gradients(tape, target, in...) {
				if !g.IsZero() {
					result = ops.Add(s, result, g)
				}
			}
			return result
		}
		t.Run(name, func(t *testing.T) {
			ran++
			for _, d := range []customdevice.Device{kit.CPU(t, 0), ragged, nested} { // the last has an empty replica
				kit.OK(t, testutil.CheckGradient(t.Context(), d, first, x, w))
			}
			if name != "all-reduce product" && name != "MaxPool2D" {
				kit.OK(t, testutil.CheckGradient(t.Context(), ragged, second, x, w))
			}
		})
	}
	if ran == len(cases) { // and not just those that -run picked
		checked.demand(t, ruled)
	}
}

// coverage says, for each op whose rule has run and each operand that can have a gradient, whether that was asked for.
type coverage map[string]map[int]bool

func (c coverage) note(call *autodiff.Call) {
	if c[call.Name] == nil {
		c[call.Name] = map[int]bool{}
	}
	for i, operand := range call.Operands {
		if operand.DType().IsFloat() && !autodiff.IsConstantIn(call.Name, i) {
			c[call.Name][i] = c[call.Name][i] || call.Wanted[i]
		}
	}
}

// withoutRule are the ops that read an operand, do not stop gradients and have no rule. Most give no floats.
var withoutRule = strings.Fields(`AllFinite And ArgMax Assert Equal Less LessEqual Not NotEqual Or
	Call MaxPool2DGradient Shard Unwrap`)

func (c coverage) demand(t *testing.T, ruled []string) {
	for _, def := range autodiff.BuiltInOps {
		switch {
		case !slices.Contains(ruled, def.Name):
			if def.Operands != 0 && !autodiff.IsConstantIn(def.Name, 0) && !slices.Contains(withoutRule, def.Name) {
				t.Errorf("%s has no gradient rule", def.Name)
			}
		case c[def.Name] == nil:
			t.Errorf("no function uses the rule of %s", def.Name)
		}
		for operand, wanted := range c[def.Name] {
			if !wanted && (operand == 0 || def.Operands > 0) {
				t.Errorf("no function needs the gradient of operand %d of %s", operand, def.Name)
			}
		}
	}
}

func TestTiesShareTheGradient(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s scope) {
		tape, x := autodiff.Record(s), ops.Const(s, []float64{2, 1, 2})
		kit.Is(t, tape.Gradient(ops.Max(s, x), x), []float64{0.5, 0, 0.5})
		kit.Is(t, tape.Gradient(ops.Maximum(s, x, ops.Const(s, 1.0)), x), []float64{1, 0.5, 1})
	})
}
