package ops_test

import (
	"context"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

var halfTypes = []tensor.DType{tensor.Float16, tensor.BFloat16}

// strictlyDefined returns a device that fails any op which its definition refuses, as a plug-in or a worker may.
func strictlyDefined(d customdevice.Device) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if def, err := customdevice.LookupOp(call.Op.Name); err == nil && def.Shape != nil {
			var types []customdevice.Type
			for _, b := range call.Operands {
				types = append(types, b.Type())
			}
			if _, err := def.Infer(call.Op.Attrs, types, 1); err != nil {
				return nil, err
			}
		}
		return next(ctx, call)
	})
}

func TestHalfTypesComputeInFloat32AndRound(t *testing.T) {
	for name, op := range map[string]func(s *ops.Scope, x, w ops.Handle) ops.Handle{
		"Mul":       ops.Mul,
		"Less":      ops.Less,
		"MatMul":    func(s *ops.Scope, x, w ops.Handle) ops.Handle { return ops.MatMul(s, x, w, ops.TransposeB) },
		"Softmax":   func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return ops.Softmax(s, x) },
		"Mean":      func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return ops.Mean(s, x, 1) },
		"Variance":  func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return ops.Variance(s, x, 1, 1) },
		"LogSumExp": func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return ops.LogSumExp(s, x, 1) },
		"ResizeBilinear": func(s *ops.Scope, x, _ ops.Handle) ops.Handle {
			return ops.ResizeBilinear(s, ops.ExpandDims(s, x, 1, 3), 2, 5)
		},
		"CrossEntropy": func(s *ops.Scope, x, _ ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, x, ops.ArgMax(s, ops.Neg(s, x), 1))
		},
	} {
		// withGradient computes in one type, and gives the result and the gradient of x in that of its arguments.
		withGradient := func(dtype tensor.DType) function.Body {
			return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
				return s.Tidy(func(s *ops.Scope) []ops.Handle {
					tape := autodiff.Record(s)
					y := op(s, ops.Cast(s, in[0], dtype), ops.Cast(s, in[1], dtype))
					if y.DType() != dtype {
						return []ops.Handle{y}
					}
					return []ops.Handle{ops.Cast(s, y, in[0].DType()), tape.Gradient(y, in[0])}
				})
			}
		}
		for _, half := range halfTypes {
			d := kit.Over(t, kit.CPU(t, 0), strictlyDefined(kit.CPU(t, 1)), &kit.CopyOnly{}, kit.CPU(t, 3))
			kit.Run(t, d, func(s *ops.Scope) {
				x := ops.Cast(s, parallel.Shard(s, [][]float32{{0.1, 2.7, -1}, {3.3, 0.9, 7}, {-0.2, 0.3, 1e-3}}), half)
				in := []ops.Handle{x, ops.Cast(s, ops.Const(s, [][]float32{{1.7, -0.3, 0.6}}), half)}
				want, got := withGradient(tensor.Float32)(s, in), withGradient(half)(s, in)
				traced := function.New(name, withGradient(half)).Call(s, in...)
				kit.OK(t, s.Err())
				kit.Equal(t, len(got), len(want))
				whole := func(h ops.Handle) *tensor.Tensor { return kit.Must(parallel.AllGather(s, h).Read(t.Context())) }
				for i := range got {
					// The gradients of a softmax take its result, which has been rounded.
					if !whole(got[i]).Equal(whole(want[i])) && (i == 0 || name != "Softmax") {
						t.Errorf("result %d of %s is %v, not %v", i, name, whole(got[i]), whole(want[i]))
					}
					kit.Equal(t, whole(traced[i]).Bytes(), whole(got[i]).Bytes())
				}
			})
		}
	}
}

func TestHalfTypesCountAndDrawBeyondTheirPrecision(t *testing.T) {
	for _, half := range halfTypes {
		kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
			wide := func(x ops.Handle) ops.Handle { return ops.Cast(s, x, tensor.Float32) }
			threes := ops.Fill(s, half, 3, 70001)
			kit.Is(t, wide(ops.Mean(s, threes)), float32(3))
			kit.Is(t, wide(parallel.Mean(s, parallel.Vary(s, threes))), float32(3))
			kit.Is(t, ops.Less(s, ops.Max(s, ops.RandomUniform(s, threes)), ops.Fill(s, half, 1)), true)
			kit.Is(t, ops.AllFinite(s, threes, wide(threes), ops.LogSumExp(s, threes)), true)
			kit.Is(t, wide(ops.Variance(s, ops.Cast(s, ops.Const(s, []float32{256, -256, 0, 0}), half), 0)), float32(32768))
		}, ops.WithSeed(1, 0))
	}
}

func TestHalfLogitsDrawTheClassesThatWideOnesDo(t *testing.T) {
	draw := func(dtype tensor.DType) *tensor.Tensor {
		classes := func(s *ops.Scope) ops.Handle { return ops.Categorical(s, ops.Fill(s, dtype, 0, 8, 5000)) }
		return kit.Must(ops.Eval(t.Context(), kit.CPU(t, 0), classes, ops.WithSeed(1, 0)))
	}
	for _, half := range halfTypes {
		kit.Equal(t, draw(half), draw(tensor.Float32))
	}
}

func TestAVariableOfAHalfTypeIsUpdated(t *testing.T) {
	d := kit.Parallel(t, 2)
	v := kit.Variable(t, d, "v", tensor.NewBF16(1))
	add := func(s *ops.Scope, _ []ops.Handle) []ops.Handle {
		v.AssignAdd(s, ops.Fill(s, tensor.BFloat16, 2))
		return []ops.Handle{v.Read(s)}
	}
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, add(s, nil)[0], tensor.NewBF16(3)) })
	kit.Run(t, d, func(s *ops.Scope) { function.New("add", add).Call(s) })
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, v.Read(s), tensor.NewBF16(5)) })
}
