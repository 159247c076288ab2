package testutil

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Sharded marks an input of [CheckGradient] or [CheckReplicas] that is to be split among the replicas. Others are
// mirrored.
type Sharded struct{ Data any }

// A program is a function under test, with its inputs.
type program struct {
	f       func(*ops.Scope, []ops.Handle) ops.Handle
	inputs  []*tensor.Tensor
	sharded []bool
}

func newProgram(f func(*ops.Scope, []ops.Handle) ops.Handle, inputs []any) (*program, error) {
	if f == nil {
		return nil, invalid.Argument("the function to check is nil")
	}
	p := &program{f: f}
	for i, input := range inputs {
		marked, sharded := input.(Sharded)
		if sharded {
			input = marked.Data
		}
		t, err := tensor.From(input)
		if err != nil {
			return nil, fmt.Errorf("input %d: %w", i, err)
		}
		p.inputs, p.sharded = append(p.inputs, t.Clone()), append(p.sharded, sharded)
	}
	return p, nil
}

func (p *program) run(s *ops.Scope) (result ops.Handle, inputs []ops.Handle) {
	for i, t := range p.inputs {
		if p.sharded[i] {
			inputs = append(inputs, parallel.Shard(s, t))
		} else {
			inputs = append(inputs, ops.Const(s, t))
		}
	}
	return p.f(s, slices.Clone(inputs)), inputs
}

// value returns the function's result, with the replicas' parts joined.
func (p *program) value(s *ops.Scope) ops.Handle {
	result, _ := p.run(s)
	return joined(s, result)
}

// target returns the number that is differentiated.
func (p *program) target(s *ops.Scope) ops.Handle {
	result, _ := p.run(s)
	return weightedSum(s, result)
}

// gradient returns a function that gives the target's whole gradient with respect to an input.
func (p *program) gradient(input int) func(*ops.Scope) ops.Handle {
	return func(s *ops.Scope) ops.Handle {
		tape := autodiff.Record(s)
		result, inputs := p.run(s)
		g := tape.Gradient(weightedSum(s, result), inputs[input])
		if g.IsZero() {
			g = ops.FillLike(s, inputs[input], 0)
		}
		return joined(s, g)
	}
}

func joined(s *ops.Scope, x ops.Handle) ops.Handle {
	if x.Type().Kind == customdevice.PerDevice {
		return parallel.AllGather(s.On(x.Device()), x)
	}
	return x
}

// weightedSum weighs each element differently, since a plain sum would hide a gradient that is misplaced.
func weightedSum(s *ops.Scope, y ops.Handle) ops.Handle {
	s = s.On(y.Device())
	weighted := ops.Mul(s, y, ops.RandomNormal(s, y))
	if y.Type().Kind == customdevice.PerDevice {
		return parallel.Sum(s, weighted)
	}
	return ops.Sum(s, weighted)
}

// evalSeeded gives every run of a program the same random values.
func evalSeeded(ctx context.Context, device customdevice.Device, body func(*ops.Scope) ops.Handle) (*tensor.Tensor, error) {
	return ops.Eval(ctx, device, body, ops.WithSeed(0, 0))
}
