package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// The words are those of numpy.random.Philox(key=[1, 2], counter=[2, 4, 0, 0]), which steps its counter first.
func TestPhiloxAgreesWithNumPy(t *testing.T) {
	want := [4]uint64{0x9c6c7a2a652199ca, 0x8bd0063b46b46424, 0xa5d5739d7699f34a, 0x7c7b7f8cd8924874}
	var got [4]uint64
	philoxKey{1, 2, 4}.fill(got[:], 3)
	if got != want {
		t.Errorf("got %#x", got)
	}
}

func drawn(t *testing.T, dtype tensor.DType, normal bool, offset, n int) *tensor.Tensor {
	t.Helper()
	out := guarded(t, dtype, n)
	if err := Random(t.Context(), out, filled(t, tensor.Uint64, []float64{5, 6, 7}, 3), offset, normal); err != nil {
		t.Fatal(err)
	}
	return out
}

var draws = map[string]struct {
	dtype  tensor.DType
	normal bool
	hash   string
}{
	"uniform32": {tensor.Float32, false, "d04885ab8390eb70"},
	"uniform64": {tensor.Float64, false, "8ea71ce7edd6b2a9"},
	"normal32":  {tensor.Float32, true, "6e29fb0b0c6a271b"},
	"normal64":  {tensor.Float64, true, "1bc9271b3c6832ae"},
}

func TestDrawsHaveTheSameBitsInAllKernels(t *testing.T) {
	forEachInstructionSet(t, func(t *testing.T) {
		for name, d := range draws {
			if got := hashOf(drawn(t, d.dtype, d.normal, 0, 2*maxRun+9), drawn(t, d.dtype, d.normal, math.MaxInt64/2, 99)); got != d.hash {
				t.Errorf("%s hashes to %s", name, got)
			}
		}
	})
}

func TestARandomValueDependsOnlyOnItsKeyAndPosition(t *testing.T) {
	for name, d := range draws {
		whole := floats(drawn(t, d.dtype, d.normal, 0, 2*maxRun))
		for _, offset := range []int{0, 1, 2, 3, 4, roundWords - 1} {
			for _, n := range []int{0, 1, 2, 3, 4, 5, 21, roundWords - 1, roundWords, roundWords + 1, maxRun + 3} {
				if !slices.Equal(floats(drawn(t, d.dtype, d.normal, offset, n)), whole[offset:][:n]) {
					t.Errorf("%s: %d values from position %d differ", name, n, offset)
				}
			}
		}
	}
}

// extremePairs gives pairs of words for radii of every size, from 0 to the largest, and for angles on and near the axes.
func extremePairs() (words []uint64) {
	source := rand.NewPCG(7, 8)
	for shift := range 65 {
		for i := range uint64(128) {
			near := source.Uint64() >> shift
			angle := i<<62 + uint64(int64(source.Uint64())>>(i/4*(i%3)))
			words = append(words, near, angle, ^near, angle, 1<<63+near, ^angle, 1<<63-near, source.Uint64())
		}
	}
	return words
}

func TestNormalValuesAreBoxMullersWithinRoundingOfTheRadius(t *testing.T) {
	words := extremePairs()
	forEachInstructionSet(t, func(t *testing.T) {
		w := takeWorkspace(tensor.Float32)
		defer w.release()
		singles, doubles := make([]float32, len(words)), make([]float64, len(words))
		normals32(w, singles, words)
		normals64(w, doubles, words)
		for i := range words {
			pair := words[i&^1:][:2]
			radius := math.Sqrt(-2 * math.Log(1-math.Ldexp(float64(pair[0]>>11), -53)))
			angle := math.Pi * math.Ldexp(float64(int64(pair[1])>>11), -52)
			want := radius * [2]float64{math.Cos(angle), math.Sin(angle)}[i%2]
			if !(math.Abs(float64(singles[i])-want) <= 3*0x1p-23*radius && math.Abs(doubles[i]-want) <= 3*0x1p-52*radius) {
				t.Fatalf("value %d of %#x is %v and %v, want %v", i%2, pair, singles[i], doubles[i], want)
			}
		}
	})
}
