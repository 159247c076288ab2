package nn

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Rotary is a rotary position embedding (RoPE), which rotates pairs of elements of each query and key by an angle that grows
// with the position. Element i pairs with element i + len(Frequencies), as in the Llama of transformers. Any elements after
// the pairs stay as they are.
type Rotary struct {
	Frequencies []float64 // in radians for each position
}

// NewRotary returns the embedding that rotates the first size elements of each head. Its frequencies fall from 1 towards
// 1/base, where base is the rope_theta of transformers.
func NewRotary(size int, base float64) *Rotary {
	r := &Rotary{}
	for i := range size / 2 {
		r.Frequencies = append(r.Frequencies, elementary.Exp(-elementary.Log(base)*float64(2*i)/float64(size)))
	}
	return r
}

// Stretched returns a copy with the llama3 scaling for a longer context. A frequency that turns fewer than low times within
// the original context is divided by the factor, one that turns more than high times stays, and those between are blended.
func (r *Rotary) Stretched(factor, low, high float64, originalContext int) *Rotary {
	if r == nil {
		return nil
	}
	stretched := &Rotary{}
	for _, frequency := range r.Frequencies {
		turns := float64(originalContext) * frequency / (2 * math.Pi)
		kept := min(max((turns-low)/(high-low), 0), 1)
		stretched.Frequencies = append(stretched.Frequencies, frequency*(kept+(1-kept)/factor))
	}
	return stretched
}

// Forward implements [Layer] for x of shape [examples, positions, heads, size], whose positions count from 0.
func (r *Rotary) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	return r.At(s, x, ops.Iota(s, max(x.Dim(1), 0)))
}

// At is Forward at the given positions, of shape [positions] or [examples, positions].
func (r *Rotary) At(s *ops.Scope, x, positions ops.Handle) ops.Handle {
	if err := cmp.Or(x.Err(), positions.Err(), r.check(x, positions)); err != nil {
		return s.Fail("Rotary", err)
	}
	precise := tensor.Float32 // even for half types, which could not count the positions
	if x.DType() == tensor.Float64 {
		precise = tensor.Float64
	}
	angles := ops.Mul(s, ops.ExpandDims(s, ops.Cast(s, positions, precise), -2, -1), ops.Cast(s, ops.Const(s, r.Frequencies), precise))
	cos, sin := ops.Cast(s, ops.Cos(s, angles), x.DType()), ops.Cast(s, ops.Sin(s, angles), x.DType())
	turned := 2 * len(r.Frequencies)
	if turned == x.Dim(3) {
		return ops.Rotate(s, x, cos, sin)
	}
	return ops.Concat(s, 3, ops.Rotate(s, ops.Slice(s, x, 3, 0, turned), cos, sin), ops.Slice(s, x, 3, turned, ops.End))
}

func (r *Rotary) check(x, positions ops.Handle) error {
	switch rank := len(positions.Type().Shape()); {
	case r == nil:
		return invalid.Argument("the rotation is nil; make one with nn.NewRotary")
	case slices.ContainsFunc(r.Frequencies, func(f float64) bool { return math.IsNaN(f) || math.IsInf(f, 0) }):
		return invalid.Argument("a frequency is not finite; give a positive base, and stretch by a positive factor")
	case len(x.Type().Shape()) != 4 || len(r.Frequencies) == 0 || 2*len(r.Frequencies) > x.Dim(3):
		return invalid.Argument("the input is %v, and there are %d frequencies; it must be [examples, positions, heads, size], "+
			"with two elements in a head for each", x.Type(), len(r.Frequencies))
	case rank < 1 || rank > 2 || positions.Dim(-1) != x.Dim(1):
		return invalid.Argument("the positions are %v for an input of %v; they must be [%d] or [examples, %[3]d]", positions.Type(), x.Type(), x.Dim(1))
	}
	return nil
}
