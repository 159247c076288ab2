package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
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

// settings are those of all optimizers.
type settings struct {
	momentum, weightDecay, beta1, beta2, epsilon float64
	nesterov                                     bool
}

// An Option configures an optimizer.
type Option func(*settings)

// WithMomentum sets the momentum of SGD. The default is 0.
func WithMomentum(momentum float64) Option { return func(s *settings) { s.momentum = momentum } }

// WithNesterov makes SGD's momentum Nesterov's.
func WithNesterov() Option { return func(s *settings) { s.nesterov = true } }

// WithWeightDecay sets the weight decay. The default is 0, and 0.01 for AdamW.
func WithWeightDecay(decay float64) Option { return func(s *settings) { s.weightDecay = decay } }

// WithBetas sets how slowly Adam's two averages change. The defaults are 0.9 and 0.999.
func WithBetas(beta1, beta2 float64) Option {
	return func(s *settings) { s.beta1, s.beta2 = beta1, beta2 }
}

// WithEpsilon sets what Adam and Adagrad add to their divisors. The defaults are 1e-8 and 1e-10.
func WithEpsilon(epsilon float64) Option { return func(s *settings) { s.epsilon = epsilon } }

func (s settings) with(options []Option) (settings, error) {
	option.Apply(&s, options)
	if !isFiniteAndNotNegative(s.momentum) || !isFiniteAndNotNegative(s.weightDecay) || !isFiniteAndNotNegative(s.epsilon) {
		return s, invalid.Argument("the momentum is %v, the weight decay %v and epsilon %v; each must be a finite number, 0 or more", s.momentum, s.weightDecay, s.epsilon)
	}
	return s, nil
}

// A slot is a kind of state that an optimizer has for each parameter.
type slot struct {
	suffix string
	count  bool // a float64 scalar, and not of the parameter's type
}

// perParameter is an optimizer that treats each parameter by itself.
type perParameter struct {
	parameters []*variable.Variable
	state      [][]*variable.Variable // by parameter and slot
	update     func(u update)
}

// An update is the work on one parameter.
type update struct {
	s         *ops.Scope
	parameter *variable.Variable
	state     []*variable.Variable
	gradient  ops.Handle
	indices   ops.Handle // of the gradient's rows, or zero if it is whole
	descent   ops.Handle // minus the learning rate, in the parameter's type
	numbers   map[float64]ops.Handle

	keepDenormals bool // in the state
}

// number returns a scalar of the parameter's type, which the parameters share.
func (u update) number(value float64) ops.Handle {
	if u.numbers[value].IsZero() {
		u.numbers[value] = ops.Scalar(u.s, u.descent, value)
	}
	return u.numbers[value]
}

// read returns what the gradient covers of the parameter, or of state that has its shape.
func (u update) read(v *variable.Variable) ops.Handle {
	if u.indices.IsZero() {
		return v.Read(u.s)
	}
	return v.ReadRows(u.s, u.indices)
}

// assign replaces what read returns.
func (u update) assign(v *variable.Variable, next ops.Handle) {
	if u.indices.IsZero() {
		v.Assign(u.s, next)
	} else {
		v.AssignRows(u.s, u.indices, next)
	}
}

// decayed returns the gradient with that of a penalty on the parameter's size.
func (u update) decayed(decay float64) ops.Handle {
	if decay == 0 {
		return u.gradient
	}
	return ops.MulAdd(u.s, u.number(decay), u.read(u.parameter), u.gradient)
}

// average returns factor times a slot, plus a term, and keeps that in the slot. Where the terms stay 0 it would decay
// into denormals and stay among them, so what is kept is flushed.
func (u update) average(slot int, factor float64, term ops.Handle) ops.Handle {
	next := ops.MulAdd(u.s, u.number(factor), u.read(u.state[slot]), term)
	if u.keepDenormals {
		u.assign(u.state[slot], next)
	} else {
		u.assign(u.state[slot], ops.FlushDenormals(u.s, next))
	}
	return next
}

func newPerParameter(ctx context.Context, variables []*variable.Variable, slots []slot, update func(update)) (Optimizer, error) {
	o := &perParameter{update: update}
	for _, v := range variables {
		if v == nil || v.Trainable() {
			o.parameters = append(o.parameters, v)
		}
	}
	if err := checkParameters(o.parameters); err != nil {
		return nil, err
	}
	o.state = make([][]*variable.Variable, len(o.parameters))
	for i, p := range o.parameters {
		for _, slot := range slots {
			v, err := slot.make(ctx, p)
			if err != nil {
				for _, made := range o.State() {
					made.Destroy(ctx)
				}
				return nil, err
			}
			o.state[i] = append(o.state[i], v)
		}
	}
	return o, nil
}

func (s slot) make(ctx context.Context, p *variable.Variable) (*variable.Variable, error) {
	if s.count {
		return variable.New(ctx, p.Device(), p.Name()+s.suffix, 0.0, variable.WithoutTraining())
	}
	return newBeside(ctx, p, s.suffix, func(s *ops.Scope) ops.Handle { return ops.FillLike(s, p.Read(s), 0) })
}

// newBeside makes state that has the type and the place of a variable, and is named after it.
func newBeside(ctx context.Context, v *variable.Variable, suffix string, first func(*ops.Scope) ops.Handle) (*variable.Variable, error) {
	options := []variable.Option{variable.WithoutTraining()}
	if v.Type().Kind == customdevice.PerDevice {
		options = append(options, variable.WithValuePerDevice())
	}
	var value ops.Handle
	err := ops.Run(ctx, v.Device(), func(s *ops.Scope) error {
		value = s.Keep(first(s))
		return nil
	})
	if err != nil {
		return nil, err
	}
	defer value.Release()
	return variable.New(ctx, v.Device(), v.Name()+suffix, value, options...)
}

func (o *perParameter) Parameters() []*variable.Variable { return o.parameters }

func (o *perParameter) State() []*variable.Variable { return slices.Concat(o.state...) }

func (o *perParameter) Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle) {
	o.UpdateSparse(s, asRows(gradients), rate)
}

func (o *perParameter) UpdateSparse(s *ops.Scope, gradients []autodiff.Rows, rate ops.Handle) {
	if !fits(s, o, gradients) {
		return
	}
	var u update
	for i, p := range o.parameters {
		if gradients[i].Values.IsZero() {
			continue
		}
		if u.descent.DType() != p.Type().DType || u.descent.Device() != p.Device() {
			u.s, u.numbers = s.On(p.Device()), map[float64]ops.Handle{}
			u.descent = ops.Neg(u.s, ops.Cast(u.s, rate, p.Type().DType))
		}
		u.parameter, u.state, u.gradient, u.indices = p, o.state[i], gradients[i].Values, gradients[i].Indices
		o.update(u)
	}
}

// fits fails the step unless there is a gradient, or a zero Handle, for each parameter.
func fits(s *ops.Scope, o Optimizer, gradients []autodiff.Rows) bool {
	if len(gradients) != len(o.Parameters()) {
		s.Fail("Update", invalid.Argument("there are %d gradients for %d parameters; give one for each of the optimizer's Parameters", len(gradients), len(o.Parameters())))
		return false
	}
	for i, p := range o.Parameters() {
		g := gradients[i].Values
		if g.Err() == nil && !coversRowsOf(gradients[i], p.Type()) {
			s.Fail("Update", invalid.Argument("parameter %q is %v, but its gradient is %v", p.Name(), p.Type(), g.Type()))
			return false
		}
		if gradients[i].Indices.Type().Kind == customdevice.PerDevice && p.Type().Kind == customdevice.Mirrored && !p.Sharded() {
			s.Fail("Update", invalid.Argument("parameter %q is mirrored, but each replica has rows of its own for it; take its gradient from autodiff.SparseGradients", p.Name()))
			return false
		}
	}
	return true
}

// Combine returns one optimizer that applies several, as when biases are to have no weight decay. No two may train the
// same parameter.
func Combine(optimizers ...Optimizer) (Optimizer, error) {
	j := &joined{optimizers: slices.Clone(optimizers)}
	for i, o := range optimizers {
		if o == nil {
			return nil, invalid.Argument("optimizer %d is nil", i)
		}
		j.parameters = append(j.parameters, o.Parameters()...)
	}
	if err := checkParameters(j.parameters); err != nil {
		return nil, err
	}
	return j, nil
}

type joined struct {
	optimizers []Optimizer
	parameters []*variable.Variable
}

func (j *joined) Parameters() []*variable.Variable { return j.parameters }

func (j *joined) State() (state []*variable.Variable) {
	for _, o := range j.optimizers {
		state = append(state, o.State()...)
	}
	return state
}

func (j *joined) Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle) {
	j.UpdateSparse(s, asRows(gradients), rate)
}

func (j *joined) UpdateSparse(s *ops.Scope, gradients []autodiff.Rows, rate ops.Handle) {
	if !fits(s, j, gradients) {
		return
	}
	for _, o := range j.optimizers {
		count := len(o.Parameters())
		applyGradients(s, o, gradients[:count], rate)
		gradients = gradients[count:]
	}
}

func checkParameters(parameters []*variable.Variable) error {
	if len(parameters) == 0 {
		return invalid.Argument("there are no parameters to train")
	}
	seen := map[*variable.Variable]bool{}
	for i, p := range parameters {
		switch {
		case p == nil:
			return invalid.Argument("parameter %d is nil", i)
		case !p.Type().DType.IsFloat():
			return invalid.Argument("parameter %q is %v; only floats can be trained", p.Name(), p.Type().DType)
		case seen[p]:
			return invalid.Argument("parameter %q is listed twice, and would be updated twice; list it once", p.Name())
		}
		seen[p] = true
	}
	return nil
}

func isFiniteAndNotNegative(x float64) bool { return x >= 0 && !math.IsInf(x, 1) }
