package collective

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A Reduction says how the members' values are combined. Half-precision types accumulate in float32.
type Reduction uint8

// The reductions.
const (
	Sum     Reduction = iota + 1 // integer sums wrap
	Product                      // integer products wrap
	Min                          // NaN wins
	Max                          // NaN wins
	Mean                         // the sum over the group's size; not for integers
)

var reductions = [...]struct {
	name string
	op   kernel.Op
}{Sum: {"sum", kernel.Add}, Product: {"product", kernel.Mul}, Min: {"min", kernel.Minimum}, Max: {"max", kernel.Maximum}, Mean: {"mean", kernel.Add}}

// String returns the reduction's name, such as "sum".
func (r Reduction) String() string {
	if r < Sum || r > Mean {
		return fmt.Sprintf("Reduction(%d)", uint8(r))
	}
	return reductions[r].name
}

func (r Reduction) check(dtype tensor.DType) error {
	switch {
	case r < Sum || r > Mean:
		return invalid.Argument("%v is not a reduction; use one such as collective.Sum", r)
	case !dtype.IsFloat() && !dtype.IsInteger():
		return invalid.Argument("cannot take the %v of %v values; convert them to numbers", r, dtype)
	case r == Mean && dtype.IsInteger():
		return invalid.Argument("the mean of %v values would be rounded; take their sum, or convert them to floats", dtype)
	}
	return nil
}
