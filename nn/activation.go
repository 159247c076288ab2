package nn

import (
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// ReLU returns the layer that replaces negative values with 0.
func ReLU() Layer { return Func(ops.ReLU) }

// Tanh returns the layer of the hyperbolic tangent.
func Tanh() Layer { return Func(ops.Tanh) }

// Sigmoid returns the layer of the logistic function.
func Sigmoid() Layer { return Func(ops.Sigmoid) }

// GELU returns the layer x·Φ(x), where Φ is the normal distribution function. Like PyTorch's default, it uses erf.
func GELU() Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		// Far out, Φ is 0 or 1 even in float64. The formula would multiply a zero by x, or by an overflow of x times the
		// gradient, so ReLU takes over there.
		const far = 40
		room := ops.Sub(s, ops.Scalar(s, x, far), ops.Abs(s, ops.StopGradient(s, x)))
		near, half := ops.Apply(s, "ReluGradient", nil, x, room), ops.Scalar(s, x, 0.5) // x where there is room, and else 0
		probability := ops.MulAdd(s, ops.Erf(s, ops.Scale(s, near, 1/math.Sqrt2)), half, half)
		return ops.MulAdd(s, near, probability, ops.ReLU(s, ops.Sub(s, x, near)))
	})
}

// Dropout returns the layer that in training sets each element to 0 with the given probability, and scales the others
// to keep the mean. An element's fate depends on its place in the whole batch, and not on the replicas.
func Dropout(probability float64) Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		if !(0 <= probability && probability <= 1) {
			return s.Fail("Dropout", invalid.Argument("the probability is %v; it must be from 0 to 1", probability))
		}
		if !isTraining(s, "Dropout") || probability == 0 {
			return x
		}
		dropped, kept := ops.Less(s, ops.RandomUniform(s, x), ops.Scalar(s, x, probability)), x
		if probability < 1 {
			kept = ops.Scale(s, x, 1/(1-probability))
		}
		return ops.Where(s, dropped, ops.Scalar(s, x, 0), kept)
	})
}

// isTraining fails the step if it has no mode, since either guess would be silently wrong for someone.
func isTraining(s *ops.Scope, layer string) bool {
	if s.Mode() != ops.Training && s.Mode() != ops.Inference {
		s.Fail(layer, tensor.Errorf(tensor.FailedPrecondition,
			"the layer works differently in training and in inference; pass it s.In(ops.Training) or s.In(ops.Inference)"))
	}
	return s.Mode() == ops.Training
}
