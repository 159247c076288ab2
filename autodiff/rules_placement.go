package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/ops"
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
			return ops.Apply(s.On(c.Operands[0].Device()), customdevice.OpPack, facts.PackAttrs(c.Operands[0].Device(), c.Operands[0].Type()), c.Gradients...)
		}),
	}
}

func unpackGradient(s *ops.Scope, c *Call) []ops.Handle {
	parts := ops.ApplyN(s, len(c.Operands), customdevice.OpUnpack, c.Attrs, c.Gradients[0])
	for i, operand := range c.Operands {
		if !c.Wanted[i] || operand.Device() == parts[i].Device() {
			continue
		}
		// The part was copied to each replica of its component.
		if isPerDevice(parts[i]) && !isPerDevice(operand) {
			parts[i] = allReduce(s.On(parts[i].Device()), "sum", parts[i])
		}
		parts[i] = ops.Copy(s.On(operand.Device()), parts[i])
	}
	return parts
}
