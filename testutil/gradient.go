package testutil

import (
	"context"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

const (
	gradientStep      = 1e-6
	gradientTolerance = 1e-6
	maxProbes         = 32
)

// Sharded marks an input of [CheckGradient] that is to be split among the replicas. Others are mirrored.
type Sharded struct{ Data any }

// CheckGradient compares the gradients of f with finite differences, and returns an error that shows the first
// element where they disagree. The inputs are float64 data, as [ops.Const] takes it, at which f is smooth. The
// result of f may have any shape and kind. Of an input with more than 32 elements, 32 are checked.
func CheckGradient(ctx context.Context, device customdevice.Device, f func(s *ops.Scope, inputs []ops.Handle) ops.Handle, inputs ...any) error {
	c := gradientCheck{ctx: ctx, device: device, f: f}
	for i, input := range inputs {
		marked, sharded := input.(Sharded)
		if sharded {
			input = marked.Data
		}
		t, err := tensor.From(input)
		if err == nil && t.DType() != tensor.Float64 {
			err = tensor.Errorf(tensor.InvalidArgument, "it is %v, and finite differences need float64", t.DType())
		}
		if err != nil {
			return fmt.Errorf("input %d: %w", i, err)
		}
		c.inputs, c.sharded = append(c.inputs, t.Clone()), append(c.sharded, sharded)
	}
	for i := range inputs {
		if err := c.check(i); err != nil {
			return fmt.Errorf("input %d: %w", i, err)
		}
	}
	return nil
}

type gradientCheck struct {
	ctx     context.Context
	device  customdevice.Device
	f       func(*ops.Scope, []ops.Handle) ops.Handle
	inputs  []*tensor.Tensor
	sharded []bool
}

func (c *gradientCheck) check(input int) error {
	gradient, err := c.eval(func(s *ops.Scope) ops.Handle {
		tape := autodiff.Record(s)
		target, handles := c.target(s)
		g := tape.Gradient(target, handles[input])
		if g.IsZero() {
			g = ops.FillLike(s, handles[input], 0)
		}
		if c.sharded[input] {
			g = parallel.AllGather(s, g)
		}
		return g
	})
	if err != nil {
		return err
	}
	values, _ := tensor.View[float64](c.inputs[input]) // CheckGradient has seen to the type
	probes := min(len(values), maxProbes)
	for probe := range probes {
		i := probe * (len(values) - 1) / max(probes-1, 1)
		want, size, err := c.slope(&values[i])
		if err != nil {
			return err
		}
		if got := gradient[i]; !(math.Abs(got-want) <= gradientTolerance*(math.Abs(want)+size/100)+1e-9) {
			return fmt.Errorf("element %d, at %v: the gradient is %v, but finite differences give %v", i, values[i], got, want)
		}
	}
	return nil
}

// slope also returns the size of the target, on which its own rounding error depends.
func (c *gradientCheck) slope(x *float64) (slope, size float64, err error) {
	center := *x
	defer func() { *x = center }()
	for _, sign := range []float64{-1, 1} {
		*x = center + sign*gradientStep
		value, err := c.eval(func(s *ops.Scope) ops.Handle {
			target, _ := c.target(s)
			return target
		})
		if err != nil {
			return 0, 0, err
		}
		slope, size = slope+sign*value[0]/(2*gradientStep), math.Abs(value[0])
	}
	return slope, size, nil
}

// target weighs each element of f's result differently, since a plain sum would hide a gradient that is misplaced.
func (c *gradientCheck) target(s *ops.Scope) (target ops.Handle, inputs []ops.Handle) {
	for i, t := range c.inputs {
		if c.sharded[i] {
			inputs = append(inputs, parallel.Shard(s, t))
		} else {
			inputs = append(inputs, ops.Const(s, t))
		}
	}
	y := c.f(s, inputs)
	s = s.On(y.Device())
	weighted := ops.Mul(s, y, ops.RandomNormal(s, y))
	if y.Type().Kind == customdevice.PerDevice {
		return parallel.Sum(s, weighted), inputs
	}
	return ops.Sum(s, weighted), inputs
}

func (c *gradientCheck) eval(body func(*ops.Scope) ops.Handle) ([]float64, error) {
	t, err := ops.Eval(c.ctx, c.device, body, ops.WithSeed(0, 0))
	if err != nil {
		return nil, err
	}
	return tensor.View[float64](t)
}
