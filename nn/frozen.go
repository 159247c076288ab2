package nn

import (
	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Frozen returns a builder of the same model whose parameters optimizers leave alone. They are stored as dtype, which is
// float32, bfloat16 or float16. Their layers still take and give float32 values, and gradients pass through them.
// Their initial values are those of ordinary parameters, rounded to dtype.
func (b *Builder) Frozen(dtype tensor.DType) *Builder {
	if dtype != tensor.Float32 && !catalog.IsHalf(dtype) && b.err == nil {
		b.err = invalid.Argument("frozen parameters cannot be %v; choose float32, bfloat16 or float16", dtype)
	}
	derived := *b
	derived.dtype, derived.options = dtype, []variable.Option{variable.WithoutTraining()}
	return &derived
}

// inFloat32 has an initializer of a half type round only once, at its end.
func inFloat32(initialize Initializer) Initializer {
	if initialize == nil {
		return nil
	}
	return func(s *ops.Scope, zeros ops.Handle) ops.Handle {
		if !catalog.IsHalf(zeros.DType()) {
			return initialize(s, zeros)
		}
		return ops.Cast(s, initialize(s, ops.Cast(s, zeros, tensor.Float32)), zeros.DType())
	}
}

// widens reports whether a weight is stored in a half type, and has to meet a float32 input.
func widens(weight, x ops.Handle) bool {
	return catalog.IsHalf(weight.DType()) && x.DType() == tensor.Float32
}

// readFor reads a parameter in the type of the input x. A wide copy may last until the backward pass, so the weights
// that make up most of a model go through project or withWeight instead.
func readFor(s *ops.Scope, v *variable.Variable, x ops.Handle) ops.Handle {
	weight := v.Read(s)
	if widens(weight, x) {
		return ops.Cast(s, weight, tensor.Float32)
	}
	return weight
}

// withWeight gives use what readFor does. A wide copy is freed when use returns, and made again for the backward pass.
func withWeight(s *ops.Scope, v *variable.Variable, x ops.Handle, use func(s *ops.Scope, weight ops.Handle) []ops.Handle) []ops.Handle {
	weight := v.Read(s)
	if !widens(weight, x) {
		return use(s, weight)
	}
	return s.Tidy(func(s *ops.Scope) []ops.Handle {
		return autodiff.Recompute(s, func(s *ops.Scope) []ops.Handle { return use(s, ops.Cast(s, weight, tensor.Float32)) })
	})
}

// project returns x·weightᵀ, and leaves no wide copy of a weight that is stored in a half type.
func project(s *ops.Scope, x, weight ops.Handle) ops.Handle {
	if widens(weight, x) {
		return ops.Apply(s, catalog.Own("WideningMatMul"), customdevice.Attrs{"transpose_b": true}, x, weight)
	}
	return ops.MatMul(s, x, weight, ops.TransposeB)
}

// lookUp returns the rows of a table at the indices. Those of a frozen one are float32.
func lookUp(s *ops.Scope, table *variable.Variable, indices ops.Handle) ops.Handle {
	rows := ops.Gather(s, table.Read(s), 0, indices)
	if catalog.IsHalf(rows.DType()) && !table.Trainable() {
		return ops.Cast(s, rows, tensor.Float32)
	}
	return rows
}
