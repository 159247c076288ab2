package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

func layoutRules() map[string]Rule {
	reshaped := byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.ReshapeLike(s, g, c.Operands[0]) })
	return map[string]Rule{
		"Reshape": reshaped, "ReshapeLike": reshaped, "ExpandDims": reshaped,
		"BroadcastTo": byOperand(same), "BroadcastLike": byOperand(same),
		"Transpose": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Transpose(s, g, inverted(c.Attrs.Ints("order"))...)
		}),
		"Slice": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "PadLike", c.Attrs, g, c.Operands[0])
		}),
		"PadLike": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.Apply(s, "Slice", c.Attrs, g) }),
		"Pad": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			stop := -c.Attrs.Int("after")
			if stop == 0 {
				stop = ops.End
			}
			return ops.Slice(s, g, c.Attrs.Int("axis"), c.Attrs.Int("before"), stop)
		}),
		"Concat": func(s *ops.Scope, c *Call) []ops.Handle {
			return ops.ApplyN(s, len(c.Operands), "SplitLike", c.Attrs, append(c.Gradients[:1:1], c.Operands...)...)
		},
		"SplitLike": func(s *ops.Scope, c *Call) []ops.Handle {
			return []ops.Handle{ops.Apply(s, "Concat", c.Attrs, c.Gradients...)}
		},
		"Gather": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "ScatterAdd", c.Attrs, ops.FillLike(s, c.Operands[0], 0), c.Operands[1], g)
		}),
		"ScatterAdd": byOperand(same, nil, func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "Gather", c.Attrs, g, c.Operands[1])
		}),
	}
}

func inverted(permutation []int) []int {
	inverse := make([]int, len(permutation))
	for from, to := range permutation {
		inverse[to] = from
	}
	return inverse
}

func reductionRules() map[string]Rule {
	// Elements that tie for the extreme share its gradient equally.
	extreme := byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
		x := c.Operands[0]
		wins := ops.Equal(s, x, unreduced(s, c.Attrs, c.Results[0]))
		winners := ops.Apply(s, "Sum", c.Attrs, ops.Cast(s, wins, x.DType()))
		return masked(s, wins, unreduced(s, c.Attrs, ops.Div(s, g, winners)))
	})
	return map[string]Rule{
		"Sum": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.BroadcastLike(s, unreduced(s, c.Attrs, g), c.Operands[0])
		}),
		"SumLike": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.BroadcastLike(s, g, c.Operands[0]) }),
		"Max":     extreme,
		"Min":     extreme,
	}
}

// unreduced makes a reduction's result broadcast against its operand.
func unreduced(s *ops.Scope, attrs customdevice.Attrs, x ops.Handle) ops.Handle {
	if axes := attrs.Ints("axes"); len(axes) > 0 {
		return ops.ExpandDims(s, x, axes...)
	}
	return x
}
