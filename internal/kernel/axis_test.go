package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// alongAxis is a kernel that keeps the shape of its operand, and what it makes of each run of elements along the axis.
type alongAxis struct {
	kernel func(ctx context.Context, out, x *tensor.Tensor, axis int) error
	plain  func(run []float64) []float64
	dtype  tensor.DType
}

var kernelsAlongAxis = map[string]alongAxis{
	"flip": {
		func(ctx context.Context, out, x *tensor.Tensor, axis int) error {
			return Spread(ctx, out, x, axis, x.Shape()[axis]-1, -1)
		},
		func(run []float64) []float64 {
			slices.Reverse(run)
			return run
		}, tensor.Float64,
	},
	"running sum": {
		func(ctx context.Context, out, x *tensor.Tensor, axis int) error {
			return CumSum(ctx, out, x, axis, false)
		},
		func(run []float64) []float64 {
			for i := 1; i < len(run); i++ {
				run[i] += run[i-1]
			}
			return run
		}, tensor.Float64,
	},
	"sort": {
		func(ctx context.Context, out, x *tensor.Tensor, axis int) error {
			return ArgSort(ctx, out, x, axis, true)
		},
		func(run []float64) (order []float64) {
			for i := range run {
				order = append(order, float64(i))
			}
			slices.SortStableFunc(order, func(a, b float64) int { return cmp.Compare(run[int(b)], run[int(a)]) })
			return order
		}, tensor.Int64,
	},
	"resample": {
		func(ctx context.Context, out, x *tensor.Tensor, axis int) error {
			var taps []Tap
			for i := range x.Shape()[axis] {
				taps = append(taps, Tap{i, i, 0.3}, Tap{0, i, 2})
			}
			return Resample(ctx, out, x, axis, taps)
		},
		func(run []float64) (blended []float64) {
			for _, value := range run {
				blended = append(blended, float64(value*0.3)+float64(run[0]*2))
			}
			return blended
		}, tensor.Float64,
	},
}

func TestKernelsAlongAnAxisGiveThePlainBitsOnAnyThreads(t *testing.T) {
	x := randomArray(rand.New(rand.NewPCG(1, 8)), tensor.Float64, 5, 3, 1100)
	operand := x.tensor(t)
	for name, k := range kernelsAlongAxis {
		for axis := range x.shape {
			what := fmt.Sprintf("%s along axis %d", name, axis)
			got := floats(checkThreadsAgree(t, what, k.dtype, x.shape, func(ctx context.Context, out *tensor.Tensor) error {
				return k.kernel(ctx, out, operand, axis)
			}))
			outer, length, inner := split(x.shape, axis)
			for lane := range outer * inner {
				first, run := lane/inner*length*inner+lane%inner, make([]float64, length)
				for i := range run {
					run[i] = x.values[first+i*inner]
				}
				for i, want := range k.plain(run) {
					if got[first+i*inner] != want {
						t.Fatalf("%s: element %d of run %d is %v, want %v", what, i, lane, got[first+i*inner], want)
					}
				}
			}
		}
	}
}

func TestKernelsAlongAnAxisWriteNothingOnceCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	x := filled(t, tensor.Float64, []float64{1, 2, 3}, 3)
	for name, k := range kernelsAlongAxis {
		out := guarded(t, k.dtype, 3)
		before := out.Clone()
		if err := k.kernel(ctx, out, x, 0); !errors.Is(err, context.Canceled) || !out.Equal(before) {
			t.Errorf("%s went on, and returned %v", name, err)
		}
	}
}
