package train

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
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
		u.assign(u.parameter, ops.MulAdd(u.s, u.descent, direction, u.read(u.parameter)))
	})
}

// NewAdagrad returns Adagrad as PyTorch defines it, for those of the variables that are trainable:
//
//	gradient += decay*parameter
//	sum += gradient²
//	parameter -= rate*gradient/(√sum + epsilon)
func NewAdagrad(ctx context.Context, variables []*variable.Variable, options ...Option) (Optimizer, error) {
	c, err := settings{epsilon: 1e-10}.with(options)
	switch {
	case err != nil:
		return nil, err
	case c.momentum != 0 || c.nesterov || c.beta1 != 0 || c.beta2 != 0:
		return nil, invalid.Argument("Adagrad has no momentum and no betas; leave them out, or use train.NewAdam")
	}
	return newPerParameter(ctx, variables, []slot{{suffix: ".sum"}}, func(u update) {
		s, g := u.s, u.decayed(c.weightDecay)
		sum := ops.MulAdd(s, g, g, u.read(u.state[0]))
		u.assign(u.state[0], sum)
		divisor := ops.Add(s, ops.Sqrt(s, sum), u.number(c.epsilon))
		u.assign(u.parameter, ops.MulAdd(s, u.descent, ops.Div(s, g, divisor), u.read(u.parameter)))
	})
}

// NewAdam returns Adam as PyTorch defines it, for those of the variables that are trainable. Weight decay is added
// to the gradient. Each parameter counts the steps in which it had a gradient. With a row-sparse gradient it is PyTorch's
// SparseAdam, which adds epsilon before it corrects the divisor.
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
		s, g, value := u.s, u.gradient, u.read(u.parameter)
		u.keepDenormals = !c.hidesDenormals(g.DType())
		if !decoupled {
			g = u.decayed(c.weightDecay)
		} else if c.weightDecay != 0 {
			value = ops.Mul(s, value, ops.MulAdd(s, u.descent, u.number(c.weightDecay), u.number(1)))
		}
		one := ops.Fill(s, tensor.Float64, 1)
		u.state[steps].AssignAdd(s, one)
		correction := func(beta float64) ops.Handle { // 1 - betaᵗ, which float32 would get wrong in its fifth digit
			return ops.Cast(s, ops.Sub(s, one, ops.Exp(s, ops.Scale(s, u.state[steps].Read(s), elementary.Log(beta)))), g.DType())
		}
		descent, deviation := ops.Div(s, u.descent, correction(c.beta1)), ops.Sqrt(s, correction(c.beta2))
		m := u.average(mean, c.beta1, ops.Mul(s, u.number(1-c.beta1), g))
		v := u.average(meanSquare, c.beta2, ops.Mul(s, ops.Mul(s, u.number(1-c.beta2), g), g))
		root := ops.Sqrt(s, v)
		if u.indices.IsZero() {
			root = ops.Div(s, root, deviation)
		} else {
			descent = ops.Mul(s, descent, deviation)
		}
		divisor := ops.Add(s, root, u.number(c.epsilon))
		u.assign(u.parameter, ops.MulAdd(s, descent, ops.Div(s, m, divisor), value))
	})
}

// hidesDenormals reports whether Adam's epsilon is so large that flushing the averages changes no divisor by as much as
// its rounding does. Flushing can lose what denormal terms would have added up to.
func (c settings) hidesDenormals(dtype tensor.DType) bool {
	rounding := 0x1p-24
	if dtype == tensor.Float64 {
		rounding = 0x1p-53
	}
	return math.Sqrt(smallestNormal(dtype)/(1-c.beta2)) <= rounding*c.epsilon
}
