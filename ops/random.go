package ops

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// WithSeed keys the step's random values. Give every step of a job the same seed, and its own number.
func WithSeed(seed, stepNumber uint64) Option {
	return func(o *settings) { o.Seeded, o.Seed, o.Number = true, seed, stepNumber }
}

// Part returns the same scope for work on the batch's examples from start up to stop, as in a micro-batch. If a
// step does the same work on each of its parts in order, they draw the random values that the whole batch would.
// A part that goes back begins a new round, with new values.
func (s *Scope) Part(start, stop int) *Scope { return (*Scope)(s.engine().Part(start, stop, nil)) }

// RandomUniform returns values from 0 up to 1 with the type, shape and kind of like.
//
// They depend only on the step's [WithSeed], on how many draws the step has made before, and on each element's
// position in the whole value. So a sharded batch gets the same values on any number of replicas.
func RandomUniform(s *Scope, like Handle) Handle {
	return Handle(s.engine().Random(like.engine(), false))
}

// RandomNormal is [RandomUniform] for the normal distribution with mean 0 and variance 1.
func RandomNormal(s *Scope, like Handle) Handle {
	return Handle(s.engine().Random(like.engine(), true))
}

// Categorical draws an int64 class for each row of logits, with the probabilities that [Softmax] gives. It drops the last
// axis, and takes one draw as [RandomUniform] does, so a row gets the same class on any number of replicas.
//
// For a temperature, divide the logits by it. A class whose logit is -∞ is never drawn. A row that has no other, or that
// holds a NaN or +∞, is an error.
func Categorical(s *Scope, logits Handle) Handle {
	if t := logits.Type(); t.DType != 0 && (!t.DType.IsFloat() || len(t.Shape()) == 0 || logits.Dim(-1) == 0) {
		return s.Fail("Categorical", invalid.Argument("the logits are %v; they must be floats, with a last axis of one class or more", t))
	}
	logits = StopGradient(s, logits)
	if isHalf(logits) { // whose noise would have so few values that the first classes won most ties
		logits = Cast(s, logits, tensor.Float32)
	}
	largest := Max(s, logits, -1)
	Assert(s, AllFinite(s, largest), "each row of logits for Categorical has a finite one, and neither a NaN nor +Inf")
	// The Gumbel-max trick. A draw of 0 would rule out its class, even if that were the only one.
	uniform := Maximum(s, RandomUniform(s, logits), Scalar(s, logits, 0x1p-54))
	noise := Log(s, Neg(s, Log(s, uniform)))
	shifted := Sub(s, logits, ExpandDims(s, largest, -1)) // or large logits would swallow the noise
	return ArgMax(s, Sub(s, shifted, noise), -1)
}
