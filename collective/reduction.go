package collective

import "github.com/lockstep/lockstep/internal/ccl"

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

// String returns the reduction's name, such as "sum".
func (r Reduction) String() string { return ccl.Reduction(r).String() }
