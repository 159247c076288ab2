package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// An Optimizer turns gradients into assignments. It keeps all that changes in variables, so a failed step leaves
// it as it was.
type Optimizer interface {
	// Parameters returns the variables that it trains. The caller must not change the slice.
	Parameters() []*variable.Variable

	// State returns the variables that it made for itself, for the caller to save or destroy.
	State() []*variable.Variable

	// Update takes one gradient for each parameter, and the learning rate as a float scalar. A parameter whose
	// gradient is the zero Handle is left alone, and so is its state.
	Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle)
}

// SGDConfig holds the settings of [NewSGD]. The zero value is plain gradient descent.
type SGDConfig struct {
	Momentum float64
}

type sgd struct {
	SGDConfig
	parameters, velocities []*variable.Variable
}

// NewSGD returns stochastic gradient descent as PyTorch defines it:
//
//	velocity = momentum*velocity + gradient
//	parameter -= rate*velocity
func NewSGD(ctx context.Context, parameters []*variable.Variable, config SGDConfig) (Optimizer, error) {
	if !isFiniteAndNotNegative(config.Momentum) {
		return nil, invalid("the momentum is %v; it must be a finite number, 0 or more", config.Momentum)
	}
	if err := checkParameters(parameters); err != nil {
		return nil, err
	}
	o := &sgd{SGDConfig: config, parameters: slices.Clone(parameters)}
	if config.Momentum == 0 {
		return o, nil
	}
	var err error
	if o.velocities, err = zerosLike(ctx, parameters, ".velocity"); err != nil {
		return nil, err
	}
	return o, nil
}

func (o *sgd) Parameters() []*variable.Variable { return o.parameters }
func (o *sgd) State() []*variable.Variable      { return slices.Clone(o.velocities) }

func (o *sgd) Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle) {
	if len(gradients) != len(o.parameters) {
		s.Fail("Update", invalid("there are %d gradients for %d parameters; give one for each", len(gradients), len(o.parameters)))
		return
	}
	var descent, momentum ops.Handle
	for i, p := range o.parameters {
		direction := gradients[i]
		if direction.IsZero() {
			continue
		}
		if direction.Err() == nil && !direction.Type().Fits(p.Type()) {
			s.Fail("Update", invalid("parameter %q is %v, but its gradient is %v", p.Name(), p.Type(), direction.Type()))
			return
		}
		if descent.DType() != p.Type().DType {
			descent, momentum = ops.Neg(s, ops.Cast(s, rate, p.Type().DType)), ops.Scalar(s, direction, o.Momentum)
		}
		if o.velocities != nil {
			direction = ops.MulAdd(s, momentum, o.velocities[i].Read(s), direction)
			o.velocities[i].Assign(s, direction)
		}
		p.Assign(s, ops.MulAdd(s, descent, direction, p.Read(s)))
	}
}

func checkParameters(parameters []*variable.Variable) error {
	if len(parameters) == 0 {
		return invalid("there are no parameters to train")
	}
	seen := map[*variable.Variable]bool{}
	for i, p := range parameters {
		switch {
		case p == nil:
			return invalid("parameter %d is nil", i)
		case !p.Type().DType.IsFloat():
			return invalid("parameter %q is %v; only floats can be trained", p.Name(), p.Type().DType)
		case seen[p]:
			return invalid("parameter %q is listed twice, and would be updated twice; list it once", p.Name())
		}
		seen[p] = true
	}
	return nil
}

// zerosLike makes one variable of optimizer state for each parameter.
func zerosLike(ctx context.Context, parameters []*variable.Variable, suffix string) (state []*variable.Variable, err error) {
	for _, p := range parameters {
		var options []variable.Option
		if p.Type().Kind == customdevice.PerDevice {
			options = append(options, variable.PerDevice())
		}
		var v *variable.Variable
		zeros, err := tensor.Zeros(p.Type().DType, p.Type().Shape()...)
		if err == nil {
			v, err = variable.New(ctx, p.Device(), p.Name()+suffix, zeros, options...)
		}
		if err != nil {
			for _, made := range state {
				made.Destroy(ctx)
			}
			return nil, err
		}
		state = append(state, v)
	}
	return state, nil
}

func isFiniteAndNotNegative(x float64) bool { return x >= 0 && !math.IsInf(x, 1) }

func invalid(format string, args ...any) error {
	return tensor.Errorf(tensor.InvalidArgument, format, args...)
}
