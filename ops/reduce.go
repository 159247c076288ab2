package ops

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/tensor"
)

func overAxes(s *Scope, name string, x Handle, axes []int) Handle {
	return apply(s, name, attrs{"axes": slices.Clone(axes)}, x)
}

// Sum adds x up over the given axes, which it drops, or over all if none is given. [ExpandDims] with the same axes
// brings them back. Like the other reductions here, it works within each replica; parallel.Sum works across them.
func Sum(s *Scope, x Handle, axes ...int) Handle { return overAxes(s, "Sum", x, axes) }

// Mean is [Sum] over the number of elements summed, for floats. It works within each replica: for a mean over a sharded
// batch, use parallel.Mean in its place. The mean of finite values is finite, even if their sum is not.
func Mean(s *Scope, x Handle, axes ...int) Handle {
	if x.DType().IsInteger() {
		return s.Fail("Mean", invalid.Argument("the mean of %v values would be rounded; cast them to a float type", x.DType()))
	}
	if isHalf(x) { // which cannot hold the count
		return Cast(s, Mean(s, Cast(s, x, tensor.Float32), axes...), x.DType())
	}
	// Where the sum overflows, the terms and their count are both scaled down by a power of two, which is exact.
	const shrink = 0x1p-40
	sum := Sum(s, x, axes...)
	scale := Where(s, Less(s, Abs(s, sum), Scalar(s, sum, math.Inf(1))), Scalar(s, sum, 1), Scalar(s, sum, shrink))
	count := overAxes(s, "Count", x, axes)
	scaled := Div(s, Sum(s, Mul(s, x, keepDims(s, scale, axes)), axes...), Mul(s, count, scale))
	mean := Handle(s.engine().StraightThrough(Div(s, sum, count).engine(), scaled.engine())) // the gradient need not wait for the scale
	span.NoteMean(x.engine(), mean.engine())
	return mean
}

// Max is like [Sum] for the largest element. NaN wins, and no elements give the type's lowest value.
func Max(s *Scope, x Handle, axes ...int) Handle { return overAxes(s, "Max", x, axes) }

// Min is like [Sum] for the smallest element. NaN wins, and no elements give the type's highest value.
func Min(s *Scope, x Handle, axes ...int) Handle { return overAxes(s, "Min", x, axes) }

// ArgMax returns the int64 index of the first largest element along an axis, which it drops. NaN is the largest.
func ArgMax(s *Scope, x Handle, axis int) Handle { return apply(s, "ArgMax", attrs{"axis": axis}, x) }

// AllFinite returns a bool scalar that says whether the float values hold neither a NaN nor an infinity.
func AllFinite(s *Scope, values ...Handle) Handle { return apply(s, "AllFinite", nil, values...) }
