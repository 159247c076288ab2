package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// ReLU returns the layer that replaces negative values with 0.
func ReLU() Layer { return Func(ops.ReLU) }

// ReLU6 returns the layer that holds values between 0 and 6.
func ReLU6() Layer { return Func(ops.ReLU6) }

// Tanh returns the layer of the hyperbolic tangent.
func Tanh() Layer { return Func(ops.Tanh) }

// Sigmoid returns the layer of the logistic function.
func Sigmoid() Layer { return Func(ops.Sigmoid) }

// GELU returns the layer x·Φ(x), where Φ is the normal distribution function. Like PyTorch's default, it uses erf.
func GELU() Layer { return Func(ops.GELU) }

// GELUTanh returns the layer of PyTorch's GELU with approximate="tanh".
func GELUTanh() Layer { return Func(ops.GELUTanh) }

// SiLU returns the layer x·σ(x), where σ is the logistic function.
func SiLU() Layer { return Func(ops.SiLU) }

// LeakyReLU returns the layer that multiplies negative values by the slope. PyTorch's default is 0.01.
func LeakyReLU(slope float64) Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.LeakyReLU(s, x, slope) })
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
