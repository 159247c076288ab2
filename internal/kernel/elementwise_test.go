package kernel

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/tensor"
)

var awkward = []float64{0, math.Copysign(0, -1), math.Inf(1), math.Inf(-1), math.NaN(), 1e-40, -1e38, 88.7, -103, 1, -1}

func awkwardValues(rng *rand.Rand, n int) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = rng.NormFloat64() * float64(1+i%2*9)
		if rng.IntN(3) == 0 {
			values[i] = awkward[rng.IntN(len(awkward))]
		}
	}
	return values
}

func sameBits(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}

func TestAssemblyGivesTheBitsOfPlainGo(t *testing.T) {
	sets := usable()
	plain, fastest := sets[0], sets[len(sets)-1]
	for op := range Op(len(definitions)) {
		for dtype := range dtypeCount {
			if reflect.ValueOf(fastest.loops[op][dtype]).Pointer() != reflect.ValueOf(plain.loops[op][dtype]).Pointer() {
				t.Run(fmt.Sprintf("op%d/%v", op, dtype), func(t *testing.T) { compareLoops(t, sets, op, dtype) })
			}
		}
	}
}

// compareLoops gives every op three operands, each whole or repeated. A loop ignores those that it does not take.
func compareLoops(t *testing.T, sets []*instructionSet, op Op, dtype tensor.DType) {
	defer func(before *instructionSet) { active = before }(active)
	rng := rand.New(rand.NewPCG(3, uint64(op)))
	draw := func(n int) *tensor.Tensor { return filled(t, dtype, awkwardValues(rng, n), n) }
	for _, n := range []int{1, 3, 7, 8, 9, 31, 500, maxRun + 5} {
		whole := []*tensor.Tensor{draw(n), draw(n), draw(n)}
		for repeated := range 1 << len(whole) {
			in := slices.Clone(whole)
			for i := range in {
				if repeated>>i&1 != 0 {
					in[i] = draw(1)
				}
			}
			var results [][]float64
			for _, active = range sets {
				out := guarded(t, dtype, n)
				if err := Elementwise(t.Context(), op, out, in...); err != nil {
					t.Fatal(err)
				}
				results = append(results, floats(out))
			}
			for i, got := range results {
				if !slices.EqualFunc(results[0], got, sameBits) {
					t.Fatalf("%s on %v:\n%s", sets[i].name, in, cmp.Diff(results[0], got, cmp.Comparer(sameBits)))
				}
			}
		}
	}
}

func TestFloat32FunctionsAreWithinThreeUnitsInTheLastPlace(t *testing.T) {
	for name, pair := range map[string]struct {
		ours  func(float32) float32
		exact func(float64) float64
	}{
		"exp": {exp32, math.Exp}, "tanh": {odd(tanhOfMagnitude), math.Tanh}, "erf": {odd(erfOfMagnitude), math.Erf},
		"sigmoid": {sigmoid(exp32), func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }},
	} {
		for magnitude := float32(1e-20); magnitude < 120; magnitude *= 1.0005 {
			for _, x := range []float32{magnitude, -magnitude} {
				got, want := math.Float32bits(pair.ours(x)), math.Float32bits(float32(pair.exact(float64(x))))
				if max(got, want)-min(got, want) > 3 {
					t.Fatalf("%s(%v) = %v, want %v", name, x, math.Float32frombits(got), math.Float32frombits(want))
				}
			}
		}
	}
}

func TestOneBadElementAnywhereIsNotFinite(t *testing.T) {
	forEachInstructionSet(t, func(t *testing.T) {
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
			for _, position := range []int{0, 1023, 2050} {
				for _, value := range awkward {
					values := slices.Repeat([]float64{-3e38}, 2051)
					values[position] = value
					if got := AllFinite(t.Context(), filled(t, dtype, values, len(values))); got != (value-value == 0) {
						t.Errorf("got %v for a %v %v at %d", got, dtype, value, position)
					}
				}
			}
		}
	})
}

func TestLongSumsKeepTheirPrecision(t *testing.T) {
	const rows = 1 << 20
	for _, width := range []int{1, 3} {
		out := guarded(t, tensor.Float32, width)
		x := filled(t, tensor.Float32, slices.Repeat([]float64{0.1}, rows*width), rows, width)
		if err := Reduce(t.Context(), Add, out, x, []bool{true, false}); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(slices.Repeat([]float64{0.1 * rows}, width), floats(out), cmpopts.EquateApprox(3e-6, 0)); diff != "" {
			t.Error(diff)
		}
	}
}

func TestBytesWidenExactly(t *testing.T) {
	forEachInstructionSet(t, func(t *testing.T) {
		want := []float64{0, 1, 127, 128, 255, 3, 4, 5, 200, 201, 202}
		out := guarded(t, tensor.Float32, len(want))
		Convert(tensor.Float32, out.Bytes(), tensor.Uint8, filled(t, tensor.Uint8, want, len(want)).Bytes())
		if diff := cmp.Diff(want, floats(out)); diff != "" {
			t.Error(diff)
		}
	})
}

func TestStreamCopiesAtAnyAlignment(t *testing.T) {
	src := cast[byte](awkwardValues(rand.New(rand.NewPCG(5, 6)), 40))
	for offset := range 70 {
		for _, n := range []int{0, 1, 64, 129, 300} {
			dst := guarded(t, tensor.Uint8, offset+n).Bytes()[offset:]
			Stream(dst, src[3:][:n])
			if !slices.Equal(dst, src[3:][:n]) {
				t.Fatalf("%d bytes at offset %d differ", n, offset)
			}
		}
	}
}
