package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func placementRules() map[string]Rule {
	return map[string]Rule{
		"Vary":               byOperand(same),
		customdevice.OpAlias: byOperand(same),
		customdevice.OpTransfer: byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Copy(s.On(c.Operands[0].Device()), g)
		}),
		customdevice.OpPack: unpackGradient,
		customdevice.OpUnpack: byOperand(func(s *ops.Scope, c *Call, _ ops.Handle) ops.Handle {
			return ops.Apply(s.On(c.Operands[0].Device()), customdevice.OpPack, c.Attrs, c.Gradients...)
		}),
		"AllReduce": allReduceGradient,
		"Broadcast": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return masked(s, isReplica(s, c.Attrs.Int("root")), g)
		}),
		"AllGather": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			part := c.Operands[0]
			offsets := make([]int, customdevice.Replicas(part.Device()))
			for replica := range offsets[1:] {
				offsets[replica+1] = offsets[replica] + part.Type().ShapeOn(replica).Len()
			}
			return ops.Apply(s, "OwnRows", customdevice.Attrs{"offsets": offsets}, g, part)
		}),
		"OwnRows": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.ReshapeLike(s, ops.Apply(s, "AllGather", nil, g), c.Operands[0])
		}),
	}
}

func isReplica(s *ops.Scope, replica int) ops.Handle {
	return ops.Equal(s, ops.Apply(s, "DeviceIndex", nil), ops.Fill(s, tensor.Int32, float64(replica)))
}

func unpackGradient(s *ops.Scope, c *Call) []ops.Handle {
	parts := ops.ApplyN(s, len(c.Operands), customdevice.OpUnpack, c.Attrs, c.Gradients[0])
	for i, operand := range c.Operands {
		if !c.Wanted[i] || operand.Device() == parts[i].Device() {
			continue
		}
		// The part was copied to each replica of its component.
		if isPerDevice(parts[i]) && !isPerDevice(operand) {
			parts[i] = ops.Apply(s.On(parts[i].Device()), "AllReduce", customdevice.Attrs{"reduction": "sum"}, parts[i])
		}
		parts[i] = ops.Copy(s.On(operand.Device()), parts[i])
	}
	return parts
}

func allReduceGradient(s *ops.Scope, c *Call) []ops.Handle {
	sum := func(x ops.Handle) ops.Handle {
		return ops.Apply(s, "AllReduce", customdevice.Attrs{"reduction": "sum"}, x)
	}
	gradients := make([]ops.Handle, len(c.Operands))
	for i, x := range c.Operands {
		if !c.Wanted[i] {
			continue
		}
		g := c.Gradients[i]
		switch c.Attrs.Text("reduction") {
		case "mean":
			g = ops.Div(s, g, ops.Scalar(s, g, float64(customdevice.Replicas(x.Device()))))
		case "min", "max":
			wins := ops.Equal(s, x, c.Results[i])
			g = masked(s, wins, ops.Div(s, g, sum(ops.Cast(s, wins, x.DType()))))
		case "product":
			// The product of the others, without dividing by a zero.
			isZero := ops.Equal(s, x, ops.Scalar(s, x, 0))
			zero, nonzero := ops.Cast(s, isZero, x.DType()), ops.Where(s, isZero, ops.Scalar(s, x, 1), x)
			others := ops.Div(s, ops.Apply(s, "AllReduce", c.Attrs, nonzero), nonzero)
			g = masked(s, ops.Equal(s, sum(zero), zero), ops.Mul(s, g, others))
		}
		gradients[i] = g
	}
	return gradients
}
