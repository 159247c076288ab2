package ops_test

import (
	"iter"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An array is the plain reference: every element is found by its index.
type array struct {
	shape  tensor.Shape
	values []float32
}

func counting(shape tensor.Shape) array {
	a := array{shape, make([]float32, shape.Len())}
	for i := range a.values {
		a.values[i] = float32(i%97 + 1)
	}
	return a
}

func zeros(shape tensor.Shape) array { return array{shape, make([]float32, shape.Len())} }

// at broadcasts: it ignores leading indices, and those on axes of length 1.
func (a array) at(index []int) *float32 {
	offset := 0
	for axis, length := range a.shape {
		offset = offset*length + index[len(index)-len(a.shape)+axis]%length
	}
	return &a.values[offset]
}

func (a array) tensor() *tensor.Tensor {
	return kit.Must(tensor.WrapBytes(tensor.Float32, a.shape, kit.Must(tensor.New(a.values)).Bytes()))
}

func indices(shape tensor.Shape) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		index := make([]int, len(shape))
		for flat := range shape.Len() {
			for axis, length := range slices.Backward(shape) {
				index[axis], flat = flat%length, flat/length
			}
			if !yield(index) {
				return
			}
		}
	}
}

var shapes = rapid.SliceOfN(rapid.SampledFrom([]int{3, 2, 1, 9, 17, 0}), 0, 4)

func shrunk(t *rapid.T, shape tensor.Shape) tensor.Shape {
	result := slices.Clone(shape[rapid.IntRange(0, len(shape)).Draw(t, "dropped"):])
	for axis := range result {
		if rapid.Bool().Draw(t, "stretched") {
			result[axis] = 1
		}
	}
	return result
}

func agrees(t *rapid.T, want array, body func(*ops.Scope) ops.Handle) {
	got, err := ops.Eval(t.Context(), cpu.New(0), body)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want.tensor(), got); diff != "" {
		t.Fatal(diff)
	}
}

func TestBroadcastingAgreesWithIndexing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := zeros(shapes.Draw(t, "shape"))
		in := rapid.Permutation([]array{counting(want.shape), counting(shrunk(t, want.shape)), counting(shrunk(t, want.shape))}).Draw(t, "operands")
		for i := range indices(want.shape) {
			*want.at(i) = *in[0].at(i)**in[1].at(i) + *in[2].at(i)
		}
		agrees(t, want, func(s *ops.Scope) ops.Handle {
			return ops.MulAdd(s, ops.Const(s, in[0].tensor()), ops.Const(s, in[1].tensor()), ops.Const(s, in[2].tensor()))
		})
		for i := range indices(want.shape) {
			*want.at(i) = *in[0].at(i)
		}
		agrees(t, want, func(s *ops.Scope) ops.Handle { return ops.BroadcastTo(s, ops.Const(s, in[0].tensor()), want.shape...) })
	})
}

func TestSumsOverAnyAxesAgreeWithIndexing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		x := counting(shapes.Draw(t, "shape"))
		want := zeros(shrunk(t, x.shape))
		for i := range indices(x.shape) {
			*want.at(i) += *x.at(i)
		}
		agrees(t, want, func(s *ops.Scope) ops.Handle {
			return ops.SumLike(s, ops.Const(s, x.tensor()), ops.Const(s, want.tensor()))
		})
	})
}

func TestTransposesAgreeWithIndexing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		x := counting(shapes.Draw(t, "shape"))
		order := rapid.Permutation([]int{0, 1, 2, 3}[:len(x.shape)]).Draw(t, "order")
		permuted := func(index []int) (result []int) {
			for _, axis := range order {
				result = append(result, index[axis])
			}
			return result
		}
		want := zeros(permuted(x.shape))
		for i := range indices(x.shape) {
			*want.at(permuted(i)) = *x.at(i)
		}
		dtype := rapid.SampledFrom([]tensor.DType{tensor.Float32, tensor.Uint8, tensor.Int16, tensor.Float64}).Draw(t, "type")
		agrees(t, want, func(s *ops.Scope) ops.Handle {
			return ops.Cast(s, ops.Transpose(s, ops.Cast(s, ops.Const(s, x.tensor()), dtype), order...), tensor.Float32)
		})
	})
}
