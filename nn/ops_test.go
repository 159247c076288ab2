package nn_test

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// The cases are those of bench/fixtures_ops.py.
func TestOpsAgreeWithPyTorch(t *testing.T) {
	t.Parallel()
	kit.SkipIfShort(t)
	cases := opCases()
	checkReferences(t, "testdata/ops.safetensors", func(_ *nn.Builder, name string) function.Body { return cases[name] })
}

func opCases() map[string]function.Body {
	type (
		scope   = *ops.Scope
		handle  = ops.Handle
		handles = []ops.Handle
	)
	unary := func(functions ...func(scope, handle) handle) function.Body {
		return func(s scope, in handles) (results handles) {
			for _, f := range functions {
				results = append(results, f(s, in[0]))
			}
			return results
		}
	}
	binary := func(f func(s scope, a, b handle) handle) function.Body {
		return func(s scope, in handles) handles { return handles{f(s, in[0], in[1])} }
	}
	floats := func(s scope, results ...handle) handles {
		for i, result := range results {
			results[i] = ops.Cast(s, result, tensor.Float32)
		}
		return results
	}
	return map[string]function.Body{
		"pow": binary(ops.Pow), "remainder": binary(ops.Remainder), "fmod": binary(ops.Fmod),
		"rsqrt": unary(ops.Rsqrt), "log1p": unary(ops.Log1p), "expm1": unary(ops.Expm1),
		"sin and cos": unary(ops.Sin, ops.Cos),
		"rounding":    unary(ops.Round, ops.Floor, ops.Ceil, ops.Trunc, ops.Sign),
		"clip": func(s scope, in handles) handles {
			return handles{ops.Clip(s, in[0], -1, 1), ops.Clip(s, in[0], 0, math.Inf(1)), ops.Clip(s, in[0], 1, -1)}
		},
		"clip between": func(s scope, in handles) handles { return handles{ops.ClipBetween(s, in[0], in[1], in[2])} },

		"split and stack": func(s scope, in handles) handles {
			return handles{ops.Stack(s, 1, ops.Split(s, in[0], -1, 2, 2)...), ops.Split(s, in[0], 2, 1, -1)[1]}
		},
		"tile and flip": func(s scope, in handles) handles {
			return handles{ops.Tile(s, ops.StridedSlice(s, in[0], -1, 1, ops.End, 2), 2, 3), ops.Flip(s, in[0], 1, -1)}
		},
		"pad": func(s scope, in handles) handles {
			x := in[0]
			return handles{
				ops.PadConstant(s, x, -1, 1, 2, -1.5), ops.PadReflect(s, x, -1, 3, 1), ops.PadReplicate(s, x, -1, 3, 1), ops.PadCircular(s, x, -1, 3, 1),
			}
		},
		"triangles": func(s scope, in handles) handles { return handles{ops.Triu(s, in[0], 1), ops.Tril(s, in[0], -1)} },
		"gather":    binary(func(s scope, x, indices handle) handle { return ops.GatherElements(s, x, 2, indices) }),
		"scatter": func(s scope, in handles) handles {
			return handles{ops.ScatterElements(s, in[0], -1, in[1], in[2]), ops.ScatterElements(s, in[0], 2, in[1], ops.Scalar(s, in[0], 7))}
		},
		"scatter add": func(s scope, in handles) handles { return handles{ops.ScatterAddElements(s, in[0], 2, in[1], in[2])} },
		"one hot":     binary(func(s scope, x, labels handle) handle { return ops.Mul(s, x, ops.OneHot(s, labels, 4, tensor.Float32)) }),

		"prod":      func(s scope, in handles) handles { return handles{ops.Prod(s, in[0], 1)} },
		"cumsum":    func(s scope, in handles) handles { return handles{ops.CumSum(s, in[0], 1), ops.CumSum(s, in[0], -1)} },
		"logsumexp": func(s scope, in handles) handles { return handles{ops.LogSumExp(s, in[0], 1)} },
		"variance": func(s scope, in handles) handles {
			return handles{ops.Variance(s, in[0], 1, -1), ops.Variance(s, in[0], 0, 1, 2)}
		},
		"variance of one": func(s scope, in handles) handles { return handles{ops.Variance(s, in[0], 1, 1)} },
		"sort": func(s scope, in handles) handles {
			up, upIndices := ops.Sort(s, in[0], -1, ops.Ascending)
			down, downIndices := ops.Sort(s, in[0], -1, ops.Descending)
			return floats(s, up, upIndices, down, downIndices, ops.ArgMin(s, in[0], 1))
		},
		"topk": func(s scope, in handles) handles {
			values, indices := ops.TopK(s, in[0], -1, 2)
			return floats(s, values, indices)
		},

		"nearest":          func(s scope, in handles) handles { return handles{ops.ResizeNearest(s, in[0], 3, 2)} },
		"nearest rounding": func(s scope, in handles) handles { return handles{ops.ResizeNearest(s, in[0], 1, 82)} },
		"bilinear":         func(s scope, in handles) handles { return handles{ops.ResizeBilinear(s, in[0], 3, 3)} },
		"aligned corners": func(s scope, in handles) handles {
			return handles{ops.ResizeBilinear(s, in[0], 1, 7, ops.WithAlignedCorners())}
		},
	}
}
