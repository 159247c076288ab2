package testutil

import (
	"context"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const (
	gradientStep      = 1e-6
	gradientTolerance = 1e-6
	maxProbes         = 32
)

// CheckGradient compares the gradients of f with finite differences, and returns an error that shows the first
// element where they disagree. The inputs are data as [ops.Const] takes it, or [Sharded]. Floats must be float64, and
// f smooth at them; other types, such as labels, are only passed on. The result of f may have any shape and kind. Of
// an input with more than 32 elements, 32 are checked. To check a layer, write it as a function of its weights.
func CheckGradient(ctx context.Context, device customdevice.Device, f func(s *ops.Scope, inputs []ops.Handle) ops.Handle, inputs ...any) error {
	p, err := newProgram(f, inputs)
	if err != nil {
		return err
	}
	c, checked := gradientCheck{p, ctx, device}, false
	for i, t := range p.inputs {
		if !t.DType().IsFloat() {
			continue
		}
		if err := c.check(i); err != nil {
			return fmt.Errorf("input %d: %w", i, err)
		}
		checked = true
	}
	if !checked {
		return invalid.Argument("no input is float64, so there is no gradient to check")
	}
	return nil
}

type gradientCheck struct {
	*program
	ctx    context.Context
	device customdevice.Device
}

func (c *gradientCheck) check(input int) error {
	values, err := tensor.View[float64](c.inputs[input])
	if err != nil {
		return invalid.Argument("it is %v, and finite differences need float64", c.inputs[input].DType())
	}
	gradient, err := c.eval(c.gradient(input))
	if err != nil {
		return err
	}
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
		value, err := c.eval(c.target)
		if err != nil {
			return 0, 0, err
		}
		slope, size = slope+sign*value[0]/(2*gradientStep), math.Abs(value[0])
	}
	return slope, size, nil
}

func (c *gradientCheck) eval(body func(*ops.Scope) ops.Handle) ([]float64, error) {
	t, err := evalSeeded(c.ctx, c.device, body)
	if err != nil {
		return nil, err
	}
	return tensor.View[float64](t)
}
