package testutil

import (
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// contents is a tensor as go-cmp shows it.
type contents struct {
	DType    string
	Shape    []int
	Elements any
}

// Tensors makes go-cmp compare tensors by type, shape and value, with NaN equal to NaN, and show which elements
// differ. Without it, go-cmp compares their bits.
func Tensors() cmp.Option { return TensorsWithin(0, 0) }

// TensorsWithin is [Tensors] with a tolerance for floats: x and y are equal if
// |x-y| ≤ max(relative·min(|x|, |y|), absolute). It applies to floats outside tensors too.
func TensorsWithin(relative, absolute float64) cmp.Option {
	return cmp.Options{cmp.Transformer("Tensor", contentsOf), cmpopts.EquateNaNs(), cmpopts.EquateApprox(relative, absolute)}
}

func contentsOf(t *tensor.Tensor) contents {
	c := contents{DType: t.DType().String(), Shape: append([]int{}, t.Shape()...)}
	switch dtype := t.DType(); {
	case dtype.IsFloat():
		c.Elements = converted[float64](t)
	case dtype == tensor.Uint64:
		c.Elements = converted[uint64](t)
	case dtype.IsInteger():
		c.Elements = converted[int64](t)
	case dtype == tensor.Bool:
		c.Elements = converted[bool](t)
	}
	return c
}

func converted[T tensor.Element](t *tensor.Tensor) []T {
	values := make([]T, t.Len())
	result, _ := tensor.Wrap(values) // a vector always fits its values
	kernel.Convert(result.DType(), result.Bytes(), t.DType(), t.Bytes())
	return values
}
