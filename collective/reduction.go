package collective

import (
	"fmt"
	"math/bits"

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

// Check reports why r cannot combine values of the given type, if it cannot.
func (r Reduction) Check(dtype tensor.DType) error {
	switch {
	case r < Sum || r > Mean:
		return invalid("%v is not a reduction; use one such as collective.Sum", r)
	case !dtype.IsFloat() && !dtype.IsInteger():
		return invalid("cannot take the %v of %v values; convert them to numbers", r, dtype)
	case r == Mean && dtype.IsInteger():
		return invalid("the mean of %v values would be rounded; take their sum, or convert them to floats", dtype)
	}
	return nil
}

// chunkElements keeps the partial results of a reduction in the first-level cache.
const chunkElements = 2048

// A reducer combines one chunk of every member's input along the fixed tree.
type reducer struct {
	op          kernel.Op
	dtype, wide tensor.DType
	sources     [][]byte
	scratch     [][]byte // one chunk for each level of the tree
}

// leftSize is where the tree splits n members: after the largest power of two below n.
func leftSize(n int) int { return 1 << (bits.Len(uint(n-1)) - 1) }

func accumulatorType(dtype tensor.DType) tensor.DType {
	if dtype == tensor.Float16 || dtype == tensor.BFloat16 {
		return tensor.Float32
	}
	return dtype
}

// reduce combines r.sources into dst, which may be one of them.
func (r *reducer) reduce(dst []byte, dtype tensor.DType, reduction Reduction) {
	r.op, r.dtype, r.wide = reductions[reduction].op, dtype, accumulatorType(dtype)
	total := dst
	if r.wide != dtype {
		total = r.level(0, 2*len(dst))
	}
	result := r.subtree(total, r.sources, 1)
	if reduction == Mean {
		count := r.level(1, r.wide.Size())
		kernel.Convert(r.wide, count, tensor.Int64, r.groupSize())
		kernel.Combine(kernel.Div, r.wide, total, result, count)
		result = total
	}
	if &result[0] != &dst[0] {
		kernel.Convert(dtype, dst, r.wide, result)
	}
}

func (r *reducer) groupSize() []byte {
	size := r.level(2, 8)
	elementsOf[int64](size)[0] = int64(len(r.sources))
	return size
}

// subtree returns the combination of sources: in dst, or where it already lies. It writes dst only at the end.
func (r *reducer) subtree(dst []byte, sources [][]byte, level int) []byte {
	if len(sources) == 1 {
		if r.wide == r.dtype {
			return sources[0]
		}
		kernel.Convert(r.wide, dst, r.dtype, sources[0])
		return dst
	}
	half := leftSize(len(sources))
	left := r.subtree(r.level(level, len(dst)), sources[:half], level+1)
	right := r.subtree(r.level(level+1, len(dst)), sources[half:], level+2)
	kernel.Combine(r.op, r.wide, dst, left, right)
	return dst
}

func (r *reducer) level(level, size int) []byte {
	for len(r.scratch) <= level {
		r.scratch = append(r.scratch, nil)
	}
	if len(r.scratch[level]) < size {
		r.scratch[level] = newBytes(size)
	}
	return r.scratch[level][:size]
}
