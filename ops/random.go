package ops

// WithSeed keys the step's random values. Give every step of a job the same seed, and its own number.
func WithSeed(seed, stepNumber uint64) Option {
	return func(o *settings) { o.Seeded, o.Seed, o.Number = true, seed, stepNumber }
}

// Part returns the same scope for work on the batch's examples from start up to stop, as in a micro-batch. If a
// step does the same work on each of its parts in order, they draw the random values that the whole batch would.
// A part that goes back begins a new round, with new values.
func (s *Scope) Part(start, stop int) *Scope { return s.ScatteredPart(start, stop, nil) }

// ScatteredPart is [Scope.Part] where the replicas' rows lie apart in the batch, as when each process keeps to its own
// data. Then start and stop count the examples of the parts so far, and skipped says for each replica how many examples
// of other parts come before its rows. Nil means start for all.
func (s *Scope) ScatteredPart(start, stop int, skipped []int) *Scope {
	return (*Scope)(s.engine().Part(start, stop, skipped))
}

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
