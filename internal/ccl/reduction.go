package ccl

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A Reduction says how the members' values are combined.
type Reduction uint8

// The values are those of collective.Reduction, and part of the protocol between members.
const (
	Sum Reduction = iota + 1
	Product
	Min
	Max
	Mean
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

// Check reports why r cannot combine values of the given type, if it cannot.
func (r Reduction) Check(dtype tensor.DType) error {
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
