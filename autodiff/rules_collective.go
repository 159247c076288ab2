package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func collectiveRules() map[string]Rule {
	return map[string]Rule{
		"Reduce": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return throughReduction(s, c, 0, ops.Apply(s, "Broadcast", customdevice.Attrs{"root": c.Attrs.Int("root")}, g))
		}),
		"ReduceScatter": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return throughReduction(s, c, 0, ops.Apply(s, "AllGather", nil, g))
		}),
		"GatherToRoot": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			attrs := customdevice.Attrs{"root": c.Attrs.Int("root"), "rows": rowsOf(c.Operands[0])}
			return ops.ReshapeLike(s, ops.Apply(s, "ScatterFromRoot", attrs, g), c.Operands[0])
		}),
		"ScatterFromRoot": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			root := c.Attrs.Int("root")
			if c.Operands[0].Type().Ragged() {
				return ops.Apply(s, "GatherToRoot", customdevice.Attrs{"root": root}, g)
			}
			return masked(s, isReplica(s, root), ops.Apply(s, "AllGather", nil, g))
		}),
		"AllToAll": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			sent, n := c.Attrs.Ints("rows"), customdevice.Replicas(g.Device())
			returned := make([]int, len(sent))
			for i, rows := range sent {
				returned[i%n*n+i/n] = rows
			}
			return ops.Apply(s, c.Name, customdevice.Attrs{"rows": returned}, g)
		}),
		"Permute": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return ops.Apply(s, c.Name, customdevice.Attrs{"destinations": inverted(c.Attrs.Ints("destinations"))}, g)
		}),
		"AllReduce": allReduceGradient,
		"Broadcast": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			return masked(s, isReplica(s, c.Attrs.Int("root")), g)
		}),
		"AllGather": byOperand(func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle {
			part := c.Operands[0]
			offsets := facts.Offsets(part.Type(), customdevice.Replicas(part.Device()))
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

// rowsOf counts a scalar as one row, as gathering does.
func rowsOf(x ops.Handle) []int {
	rows := make([]int, customdevice.Replicas(x.Device()))
	for replica := range rows {
		shape := x.Type().ShapeOn(replica)
		rows[replica] = shape[:min(1, len(shape))].Len()
	}
	return rows
}

func allReduce(s *ops.Scope, reduction string, x ops.Handle) ops.Handle {
	return ops.Apply(s, "AllReduce", customdevice.Attrs{"reduction": reduction}, x)
}

func allReduceGradient(s *ops.Scope, c *Call) []ops.Handle {
	gradients := make([]ops.Handle, len(c.Operands))
	for i, wanted := range c.Wanted {
		if wanted {
			gradients[i] = throughReduction(s, c, i, c.Gradients[i])
		}
	}
	return gradients
}

// throughReduction gives an operand's gradient from that of the whole, mirrored result of its reduction.
func throughReduction(s *ops.Scope, c *Call, operand int, g ops.Handle) ops.Handle {
	switch x, reduction := c.Operands[operand], c.Attrs.Text("reduction"); reduction {
	case "mean":
		return ops.Div(s, g, ops.Scalar(s, g, float64(customdevice.Replicas(x.Device()))))
	case "min", "max":
		wins := ops.Equal(s, x, allReduce(s, reduction, x))
		return masked(s, wins, ops.Div(s, g, allReduce(s, "sum", ops.Cast(s, wins, x.DType()))))
	case "product":
		// The product of the others, without dividing by a zero.
		isZero := ops.Equal(s, x, ops.Scalar(s, x, 0))
		zero, nonzero := ops.Cast(s, isZero, x.DType()), ops.Where(s, isZero, ops.Scalar(s, x, 1), x)
		others := ops.Div(s, allReduce(s, reduction, nonzero), nonzero)
		return masked(s, ops.Equal(s, allReduce(s, "sum", zero), zero), ops.Mul(s, g, others))
	}
	return g
}
