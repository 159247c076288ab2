package kernel

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/tensor"
)

// eighths returns numbers from -2 to 2 that are the same on every architecture.
func eighths(t *testing.T, source *rand.PCG, shape ...int) *tensor.Tensor {
	values := make([]float64, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = float64(source.Uint64()%33)/8 - 2
	}
	return filled(t, tensor.Float32, values, shape...)
}

func TestASoftmaxsExponentialIsCloseAndNeverDenormal(t *testing.T) {
	distances := []float64{0, math.Inf(-1), -math.MaxFloat32, math.NaN()}
	for i := range 20000 {
		distances = append(distances, float64(float32(i)*-0.0051))
	}
	forEachInstructionSet(t, func(t *testing.T) {
		out := guarded(t, tensor.Float32, len(distances))
		if err := Elementwise(t.Context(), expBelow, out, filled(t, tensor.Float32, distances, len(distances)), filled(t, tensor.Float32, []float64{0})); err != nil {
			t.Fatal(err)
		}
		for i, got := range floats(out) {
			want := math.Exp(distances[i])
			near := math.Abs(got-want) <= (3e-7-2e-8*distances[i])*want && got >= 0x1p-100
			if !near && !sameBits(got, want) && (got != 0 || !(want < 0x1p-99)) || distances[i] == 0 && got != 1 {
				t.Fatalf("e^%v = %v, want %v", distances[i], got, want)
			}
		}
	})
}

// Many blocks of queries and of keys, in several shares, beside a plain softmax of one query at a time.
func TestLongAttentionAgreesWithFloat64InAllKernels(t *testing.T) {
	const queries, keys, heads, size, valueSize = 401, 203, 6, 3, 2
	source := rand.NewPCG(5, 6)
	allowed := make([]float64, keys)
	for i := 5; i < keys-3; i++ {
		allowed[i] = float64(i % 7)
	}
	g := AttentionGradient{
		Attention: Attention{
			Queries: eighths(t, source, 1, queries, heads, size), Keys: eighths(t, source, 1, keys, 1, size), Values: eighths(t, source, 1, keys, 1, valueSize),
			Mask: filled(t, tensor.Bool, allowed, keys), Seeds: guarded(t, tensor.Uint64), Scale: 0.75, Causal: true,
		},
		Outer: eighths(t, source, 1, queries, heads, valueSize), Baseline: eighths(t, source, 1, queries, heads),
	}
	q, k, v, outer, baseline := floats(g.Queries), floats(g.Keys), floats(g.Values), floats(g.Outer), floats(g.Baseline)
	out, ofQ, ofK, ofV := make([]float64, len(outer)), make([]float64, len(q)), make([]float64, len(k)), make([]float64, len(v))
	for i := range queries * heads {
		weights, total := make([]float64, min(i/heads+1, keys)), 1e-300
		for j := range weights {
			if allowed[j] != 0 {
				weights[j] = math.Exp(g.Scale * (q[i*size]*k[j*size] + q[i*size+1]*k[j*size+1] + q[i*size+2]*k[j*size+2]))
				total += weights[j]
			}
		}
		for j, weight := range weights {
			ofScore := -baseline[i]
			for d := range valueSize {
				out[i*valueSize+d] += weight / total * v[j*valueSize+d]
				ofV[j*valueSize+d] += weight / total * outer[i*valueSize+d]
				ofScore += outer[i*valueSize+d] * v[j*valueSize+d]
			}
			for d := range size {
				ofQ[i*size+d] += g.Scale * weight / total * ofScore * k[j*size+d]
				ofK[j*size+d] += g.Scale * weight / total * ofScore * q[i*size+d]
			}
		}
	}
	forEachInstructionSet(t, func(t *testing.T) {
		like := func(x *tensor.Tensor) *tensor.Tensor { return guarded(t, tensor.Float32, x.Shape()...) }
		got := []*tensor.Tensor{like(g.Outer), like(g.Queries), like(g.Keys), like(g.Values)}
		g.Largest, g.Total = like(g.Baseline), like(g.Baseline)
		if err := g.Forward(t.Context(), got[0], g.Largest, g.Total); err != nil {
			t.Fatal(err)
		}
		if err := g.Run(t.Context(), got[1], got[2], got[3]); err != nil {
			t.Fatal(err)
		}
		for i, want := range [][]float64{out, ofQ, ofK, ofV} {
			if diff := cmp.Diff(want, floats(got[i]), cmpopts.EquateApprox(1e-5, 3e-5)); diff != "" {
				t.Errorf("result %d:\n%s", i, diff)
			}
		}
		if hash := hashOf(got...); Name() != "go" && hash != "b2f65afb7304265d" {
			t.Errorf("the results hash to %s", hash)
		}
	})
}

func TestALinearLossOfSeveralBandsIsThatOfTheWholeLogits(t *testing.T) {
	const rows, features, classes = 2*bandRows + 9, 5, 45
	source := rand.NewPCG(7, 8)
	labels := make([]float64, rows)
	for i := range labels {
		labels[i] = float64(i % classes)
	}
	l := LinearLoss{X: eighths(t, source, rows, features), Weight: eighths(t, source, classes, features), Labels: filled(t, tensor.Int32, labels, rows)}
	outer := eighths(t, source, rows)
	forEachInstructionSet(t, func(t *testing.T) {
		result := func(shape ...int) *tensor.Tensor { return guarded(t, tensor.Float32, shape...) }
		factor := func(x *tensor.Tensor, transposed bool) Factor { return FactorOf(ViewOf(x), transposed) }
		logits, ofLogits, alone := result(rows, classes), result(rows, classes), result(rows)
		want := []*tensor.Tensor{result(rows), result(rows, features), result(classes, features)}
		got := []*tensor.Tensor{result(rows), result(rows, features), result(classes, features)}
		back := l
		back.Outer, back.OfX, back.OfWeight = outer, got[1], got[2]
		for _, err := range []error{
			MatMul(t.Context(), logits, factor(l.X, false), factor(l.Weight, true), Epilogue{}),
			CrossEntropy(t.Context(), want[0], logits, l.Labels),
			CrossEntropyGradient(t.Context(), ofLogits, outer, logits, l.Labels),
			MatMul(t.Context(), want[1], factor(ofLogits, false), factor(l.Weight, false), Epilogue{}),
			MatMul(t.Context(), want[2], factor(ofLogits, true), factor(l.X, false), Epilogue{}),
			l.Run(t.Context(), alone),
			back.Run(t.Context(), got[0]),
		} {
			if err != nil {
				t.Fatal(err)
			}
		}
		for i := range want {
			if diff := cmp.Diff(floats(want[i]), floats(got[i]), cmpopts.EquateApprox(1e-5, 3e-5)); diff != "" {
				t.Errorf("result %d:\n%s", i, diff)
			}
		}
		if hash := hashOf(got...); !alone.Equal(got[0]) || Name() != "go" && hash != "6c980fcc5cf77257" {
			t.Errorf("the results hash to %s, and the losses are %v beside the gradients and %v alone", hash, got[0], alone)
		}
	})
}
