package autodiff

import (
	"math"

	"github.com/lockstep/lockstep/ops"
)

func elementwiseRules() map[string]Rule {
	negated := func(s *ops.Scope, _ *Call, g ops.Handle) ops.Handle { return ops.Neg(s, g) }
	return map[string]Rule{
		"Add":    byOperand(same, same),
		"Sub":    byOperand(same, negated),
		"Neg":    byOperand(negated),
		"Mul":    byOperand(times(1), times(0)),
		"MulAdd": byOperand(times(1), times(0), same),
		"Div": byOperand(over(1), func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Neg(s, ops.Mul(s, over(1)(s, c, g), c.Results[0]))
		}),
		"Maximum": byOperand(extreme(ops.Less, 0), extreme(ops.Less, 1)),
		"Minimum": byOperand(extreme(ops.Greater, 0), extreme(ops.Greater, 1)),
		"Abs": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Sub(s, wherePositive(s, g, c.Operands[0]), wherePositive(s, g, ops.Neg(s, c.Operands[0])))
		}),
		"Exp": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.Mul(s, g, c.Results[0]) }),
		"Log": byOperand(over(0)),
		"Sqrt": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Div(s, g, ops.Scale(s, c.Results[0], 2))
		}),
		"Tanh": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			y := c.Results[0]
			return ops.Mul(s, g, ops.Sub(s, ops.Scalar(s, y, 1), ops.Mul(s, y, y)))
		}),
		"Erf": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			x := c.Operands[0]
			return ops.Mul(s, g, ops.Scale(s, ops.Exp(s, ops.Neg(s, ops.Mul(s, x, x))), 2/math.SqrtPi))
		}),
		"Sigmoid": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			y := c.Results[0]
			return ops.Mul(s, g, ops.Mul(s, y, ops.Sub(s, ops.Scalar(s, y, 1), y)))
		}),
		"Softplus": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Mul(s, g, ops.Sigmoid(s, c.Operands[0]))
		}),
		"FlushDenormals": byOperand(same),
		"Relu":           byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return wherePositive(s, g, c.Results[0]) }),
		"ReluGradient":   byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return wherePositive(s, g, c.Operands[1]) }),
		"Where": byOperand(nil,
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return masked(s, c.Operands[0], g) },
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return masked(s, ops.Not(s, c.Operands[0]), g) }),
		"Cast": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.Cast(s, g, c.Operands[0].DType()) }),
	}
}

func times(operand int) partial {
	return func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.Mul(s, g, c.Operands[operand]) }
}

func over(operand int) partial {
	return func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return ops.Div(s, g, c.Operands[operand]) }
}

// extreme gives an operand the gradient where it did not lose, and half of it in a tie.
func extreme(loses func(s *ops.Scope, a, b ops.Handle) ops.Handle, operand int) partial {
	return func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
		own, other := c.Operands[operand], c.Operands[1-operand]
		share := ops.Where(s, ops.Equal(s, own, other), ops.Scale(s, g, 0.5), g)
		return masked(s, ops.Not(s, loses(s, own, other)), share)
	}
}

func masked(s *ops.Scope, condition, g ops.Handle) ops.Handle {
	return ops.Where(s, condition, g, ops.Scalar(s, g, 0))
}

func wherePositive(s *ops.Scope, g, x ops.Handle) ops.Handle {
	return ops.Apply(s, "ReluGradient", nil, g, x)
}
