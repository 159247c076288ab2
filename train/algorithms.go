package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// NewSGD returns stochastic gradient descent as PyTorch defines it, for those of the variables that are trainable:
//
//	gradient += decay*parameter
//	velocity = momentum*velocity + gradient
//	parameter -= rate*velocity   // or with Nesterov's momentum, rate*(gradient + momentum*velocity)
func NewSGD(ctx context.Context, variables []*variable.Variable, options ...Option) (Optimizer, error) {
	c, err := settings{}.with(options)
	switch {
	case err != nil:
		return nil, err
	case c.beta1 != 0 || c.beta2 != 0 || c.epsilon != 0:
		return nil, invalid.Argument("SGD has no betas and no epsilon; use train.WithMomentum, or train.NewAdam")
	case c.nesterov && c.momentum == 0:
		return nil, invalid.Argument("Nesterov's momentum needs a momentum; add train.WithMomentum")
	}
	var slots []slot
	if c.momentum != 0 {
		slots = []slot{{suffix: ".velocity"}}
	}
	return newPerParameter(ctx, variables, slots, func(u update) {
		direction := u.decayed(c.weightDecay)
		if c.nesterov {
			direction = ops.MulAdd(u.s, u.number(c.momentum), u.average(0, c.momentum, direction), direction)
		} else if c.momentum != 0 {
			direction = u.average(0, c.momentum, direction)
		}
		u.parameter.Assign(u.s, ops.MulAdd(u.s, u.descent, direction, u.parameter.Read(u.s)))
	})
}

// NewAdam returns Adam as PyTorch defines it, for those of the variables that are trainable. Weight decay is added
// to the gradient. Each parameter counts the steps in which it had a gradient.
func NewAdam(ctx context.Context, variables []*variable.Variable, options ...Option) (Optimizer, error) {
	return newAdam(ctx, variables, false, options)
}

// NewAdamW is [NewAdam] with decoupled weight decay: each step first multiplies the parameter by 1 - rate*decay.
func NewAdamW(ctx context.Context, variables []*variable.Variable, options ...Option) (Optimizer, error) {
	return newAdam(ctx, variables, true, append([]Option{WithWeightDecay(0.01)}, options...))
}

func newAdam(ctx context.Context, variables []*variable.Variable, decoupled bool, options []Option) (Optimizer, error) {
	c, err := settings{beta1: 0.9, beta2: 0.999, epsilon: 1e-8}.with(options)
	switch {
	case err != nil:
		return nil, err
	case c.momentum != 0 || c.nesterov:
		return nil, invalid.Argument("Adam has no momentum but its first beta; use train.WithBetas")
	case !(0 <= c.beta1 && c.beta1 < 1 && 0 <= c.beta2 && c.beta2 < 1):
		return nil, invalid.Argument("the betas are %v and %v; each must be at least 0 and below 1", c.beta1, c.beta2)
	}
	const mean, meanSquare, steps = 0, 1, 2
	slots := []slot{mean: {suffix: ".exp_avg"}, meanSquare: {suffix: ".exp_avg_sq"}, steps: {suffix: ".step", count: true}}
	return newPerParameter(ctx, variables, slots, func(u update) {
		s, g, value := u.s, u.gradient, u.parameter.Read(u.s)
		if !decoupled {
			g = u.decayed(c.weightDecay)
		} else if c.weightDecay != 0 {
			value = ops.Mul(s, value, ops.MulAdd(s, u.descent, u.number(c.weightDecay), u.number(1)))
		}
		one := ops.Fill(s, tensor.Float64, 1)
		u.state[steps].AssignAdd(s, one)
		correction := func(beta float64) ops.Handle { // 1 - betaᵗ, which float32 would get wrong in its fifth digit
			return ops.Cast(s, ops.Sub(s, one, ops.Exp(s, ops.Scale(s, u.state[steps].Read(s), math.Log(beta)))), g.DType())
		}
		descent, deviation := ops.Div(s, u.descent, correction(c.beta1)), ops.Sqrt(s, correction(c.beta2))
		m := u.average(mean, c.beta1, ops.Mul(s, u.number(1-c.beta1), g))
		v := u.average(meanSquare, c.beta2, ops.Mul(s, ops.Mul(s, u.number(1-c.beta2), g), g))
		divisor := ops.Add(s, ops.Div(s, ops.Sqrt(s, v), deviation), u.number(c.epsilon))
		u.parameter.Assign(s, ops.MulAdd(s, descent, ops.Div(s, m, divisor), value))
	})
}

// ClipNorm scales the gradients so that the Euclidean norm of all of them together is at most limit, as PyTorch's
// clip_grad_norm_ does. It also returns that norm before scaling, as a float64 scalar. Zero Handles stay as they are.
func ClipNorm(s *ops.Scope, gradients []ops.Handle, limit float64) (clipped []ops.Handle, norm ops.Handle) {
	if !(limit > 0) {
		s.Fail("ClipNorm", invalid.Argument("the limit is %v; it must be above 0", limit))
	}
	squares := ops.Fill(s, tensor.Float64, 0)
	for _, g := range gradients {
		if g.IsZero() {
			continue
		}
		sum := ops.Sum(s, ops.Mul(s, g, g))
		if g.Type().Kind == customdevice.PerDevice {
			sum = parallel.AllReduce(s, sum, collective.Sum)
		}
		squares = ops.Add(s, squares, ops.Cast(s, sum, tensor.Float64))
	}
	norm = ops.Sqrt(s, squares)
	factor := ops.Minimum(s, ops.Div(s, ops.Scalar(s, norm, limit), ops.Add(s, norm, ops.Scalar(s, norm, 1e-6))), ops.Scalar(s, norm, 1))
	clipped = slices.Clone(gradients)
	for i, g := range gradients {
		if !g.IsZero() {
			clipped[i] = ops.Mul(s, g, ops.Cast(s, factor, g.DType()))
		}
	}
	return clipped, norm
}
