package autodiff

import (
	"github.com/lockstep/lockstep/ops"
)

func windowRules() map[string]Rule {
	// A convolution and its two gradients are each linear in both operands, so they are each other's gradients.
	convolve := func(s *ops.Scope, c *Call, images, filters ops.Handle) ops.Handle {
		return ops.Apply(s, "Conv2D", c.Attrs, images, filters)
	}
	ofImages := func(s *ops.Scope, c *Call, g, filters, images ops.Handle) ops.Handle {
		return ops.Apply(s, "Conv2DInputGradient", c.Attrs, g, filters, noExamples(s, images))
	}
	ofFilters := func(s *ops.Scope, c *Call, g, images, filters ops.Handle) ops.Handle {
		return ops.Apply(s, "Conv2DFilterGradient", c.Attrs, g, images, filters)
	}
	return map[string]Rule{
		"Conv2D": byOperand(
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				return ofImages(s, c, g, c.Operands[1], c.Operands[0])
			},
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				return ofFilters(s, c, g, c.Operands[0], c.Operands[1])
			}),
		"Conv2DInputGradient": byOperand(
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return convolve(s, c, g, c.Operands[1]) },
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				return ofFilters(s, c, c.Operands[0], g, c.Operands[1])
			}),
		"Conv2DFilterGradient": byOperand(
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle { return convolve(s, c, c.Operands[1], g) },
			func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
				return ofImages(s, c, c.Operands[0], g, c.Operands[1])
			}),
		"MaxPool2D": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "MaxPool2DGradient", c.Attrs, g, c.Results[1], noExamples(s, c.Operands[0]))
		}),
		"AveragePool2D": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "AveragePool2DGradient", c.Attrs, g, noExamples(s, c.Operands[0]))
		}),
		"AveragePool2DGradient": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, "AveragePool2D", c.Attrs, g)
		}),
	}
}

// noExamples gives the shape of images without keeping their memory in use.
func noExamples(s *ops.Scope, images ops.Handle) ops.Handle { return ops.Slice(s, images, 0, 0, 0) }
