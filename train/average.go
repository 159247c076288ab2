package train

import (
	"cmp"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// Average has a job keep a running average of its weights. Validation uses the average, and the job ends with it; the steps go on
// from the weights themselves. The zero value means no average.
//
// The nth update moves the average toward the weights by 1 - Decay, or by 1/n if that is more. So the first updates make a plain
// mean, and nothing of the initial weights stays in it. Running statistics of floats, as in batch norm, are averaged too.
// The average of 16-bit weights is kept in float32, and rounded for use.
type Average struct {
	// Decay is above 0 and at most 1. One such as 0.999 gives an exponential moving average, and 1 the plain mean of all
	// updates, as in stochastic weight averaging.
	Decay float64
	// After is how many steps pass before the average begins.
	After int
	// Every is the number of steps from one update to the next. The default is 1. An update passes over all the weights, also
	// those of a sparse table.
	Every int
}

func (a Average) check() error {
	switch {
	case a == Average{}:
	case !(a.Decay > 0 && a.Decay <= 1):
		return invalid.Argument("the Average's Decay is %v; it must be above 0 and at most 1, such as 0.999", a.Decay)
	case a.After < 0 || a.Every < 0:
		return invalid.Argument("the Average's After is %d and its Every %d; neither may be negative", a.After, a.Every)
	}
	return nil
}

// includes reports whether the step of a number, counted from 1, updates the average.
func (a Average) includes(step int) bool {
	return a != Average{} && step > a.After && (step-a.After)%max(a.Every, 1) == 0
}

// updateAverage follows the optimizer in its step, so that both take effect or neither does.
func (r *run) updateAverage(s *ops.Scope) {
	if r.averaged == 0 { // arithmetic would not give the weights exactly
		for _, pair := range r.average {
			on := s.On(pair.copy.Device())
			pair.setAverage(on, widened(on, pair.original))
		}
		return
	}
	share := max(1-r.job.Average.Decay, 1/float64(r.averaged+1))
	s.Tidy(func(s *ops.Scope) []ops.Handle { return r.work.average.call(s, ops.Const(s, share)) })
}

// doAverage takes the share of the way by which the averages move.
func (w *work) doAverage(s *ops.Scope, args []ops.Handle) []ops.Handle {
	for _, pair := range w.averages {
		s.On(pair.copy.Device()).Tidy(func(s *ops.Scope) []ops.Handle {
			weights, average := widened(s, pair.original), cmp.Or(pair.wide, pair.copy).Read(s)
			moved := ops.MulAdd(s, ops.Cast(s, args[0], weights.DType()), ops.Sub(s, weights, average), average)
			moved = ops.Where(s, ops.Equal(s, weights, average), weights, moved) // an infinity that masks something stays one
			pair.setAverage(s, ops.FlushDenormals(s, moved))
			return nil
		})
	}
	return nil
}

// setAverage takes a value of at least 32 bits.
func (c copyOf) setAverage(s *ops.Scope, value ops.Handle) {
	if c.wide != nil {
		c.wide.Assign(s, value)
		value = ops.Cast(s, value, c.copy.Type().DType)
	}
	c.copy.Assign(s, value)
}
