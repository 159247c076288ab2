package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

func matrixRules() map[string]Rule {
	return map[string]Rule{
		"MatMul": byOperand(leftFactor, rightFactor),
		"Softmax": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return throughSoftmax(s, g, c.Results[0])
		}),
		"LogSoftmax": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Sub(s, g, ops.Mul(s, ops.Exp(s, c.Results[0]), rowSums(s, g)))
		}),
		"CrossEntropy": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "CrossEntropyGradient", nil, g, c.Operands[0], c.Operands[1])
		}),
		"CrossEntropyGradient": byOperand(
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				unscaled := ops.Apply(s, c.Name, nil, ops.FillLike(s, c.Operands[0], 1), c.Operands[1], c.Operands[2])
				return ops.Sum(s, ops.Mul(s, g, unscaled), -1)
			},
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				return throughSoftmax(s, ops.Mul(s, g, ops.ExpandDims(s, c.Operands[0], -1)), ops.Softmax(s, c.Operands[1]))
			}),
	}
}

func product(s *ops.Scope, a ops.Handle, transposeA bool, b ops.Handle, transposeB bool) ops.Handle {
	return ops.Apply(s, "MatMul", customdevice.Attrs{"transpose_a": transposeA, "transpose_b": transposeB}, a, b)
}

func leftFactor(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
	b, transposed := c.Operands[1], c.Attrs.Bool("transpose_b")
	if c.Attrs.Bool("transpose_a") {
		return product(s, b, transposed, g, true)
	}
	return product(s, g, false, b, !transposed)
}

func rightFactor(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
	a, transposed := c.Operands[0], c.Attrs.Bool("transpose_a")
	// One matrix that multiplied many gets one tall product, in place of a sum of many.
	if b := c.Operands[1].Type(); !transposed && len(b.Shape()) == 2 && len(a.Type().Shape()) > 2 && !b.Ragged() && b.Shape().Len() > 0 {
		a, g = ops.Reshape(s, a, -1, a.Dim(-1)), ops.Reshape(s, g, -1, g.Dim(-1))
	}
	if c.Attrs.Bool("transpose_b") {
		return product(s, g, true, a, transposed)
	}
	return product(s, a, !transposed, g, false)
}

func rowSums(s *ops.Scope, x ops.Handle) ops.Handle { return ops.ExpandDims(s, ops.Sum(s, x, -1), -1) }

func throughSoftmax(s *ops.Scope, g, probabilities ops.Handle) ops.Handle {
	return ops.Mul(s, probabilities, ops.Sub(s, g, rowSums(s, ops.Mul(s, g, probabilities))))
}
