package train

import (
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
)

// A Schedule gives the learning rate of each step, counted from 0.
type Schedule func(step int) float64

// Constant keeps one rate.
func Constant(rate float64) Schedule { return func(int) float64 { return rate } }

// Cosine lowers the rate along half a cosine, to reach 0 after the given number of steps and stay there.
func Cosine(rate float64, steps int) Schedule {
	return func(step int) float64 {
		return rate * (1 + elementary.CosPi(float64(min(step, steps))/length(steps))) / 2
	}
}

// Linear lowers the rate evenly, to reach 0 after the given number of steps and stay there.
func Linear(rate float64, steps int) Schedule {
	return func(step int) float64 { return rate * float64(max(steps-step, 0)) / length(steps) }
}

// length makes a schedule of no steps give NaN, which Fit refuses.
func length(steps int) float64 {
	if steps < 1 {
		return math.NaN()
	}
	return float64(steps)
}

// WarmUp raises the rate evenly over the given number of steps, up to the first rate of another schedule, and then
// follows that one from its start.
func WarmUp(steps int, then Schedule) Schedule {
	if then == nil {
		return nil // which Fit explains
	}
	return func(step int) float64 {
		if step < steps {
			return then(0) * float64(step+1) / float64(steps)
		}
		return then(step - max(steps, 0))
	}
}
