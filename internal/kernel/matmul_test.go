package kernel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
	"gonum.org/v1/gonum/mat"

	"github.com/lockstep/lockstep/tensor"
)

// Small integers make every product exact, so the comparison needs no tolerance.
func TestMatMulAgreesWithGonumAcrossBlockEdges(t *testing.T) {
	sizes := [][3]int{{1, 1, 1}, {7, 257, 17}, {8, 513, 300}, {1031, 5, 9}, {13, 3, 2100}, {128, 100, 10}, {30, 512, 70}, {30, 1024, 70}, {5, 1025, 33}, {3, 4100, 160}, {2050, 1030, 2}}
	if testing.Short() {
		sizes = sizes[:2]
	}
	rng := rand.New(rand.NewPCG(1, 2))
	for range 40 {
		sizes = append(sizes, [3]int{1 + rng.IntN(20), 1 + rng.IntN(40), 1 + rng.IntN(70)})
	}
	forEachInstructionSet(t, func(t *testing.T) {
		for _, size := range sizes {
			for layout := range 4 {
				transposeA, transposeB := layout&1 != 0, layout&2 != 0
				a, b := randomMatrix(rng, size[0], size[1], transposeA), randomMatrix(rng, size[1], size[2], transposeB)
				var want mat.Dense
				want.Mul(transposedIf(a, transposeA), transposedIf(b, transposeB))
				for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64, tensor.Int32, tensor.Int64} {
					out := guarded(t, dtype, size[0], size[2])
					if err := matMul(t.Context(), out, stored(t, dtype, a), stored(t, dtype, b), transposeA, transposeB, Epilogue{}); err != nil {
						t.Fatal(err)
					}
					if !out.Equal(stored(t, dtype, &want)) {
						t.Fatalf("%v %v, transposed %v %v:\n%s", dtype, size, transposeA, transposeB, cmp.Diff(want.RawMatrix().Data, floats(out)))
					}
				}
			}
		}
	})
}

func TestMatMulStopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	x := filled(t, tensor.Float32, []float64{1}, 1, 1)
	if err := matMul(ctx, guarded(t, tensor.Float32, 1, 1), x, x, false, false, Epilogue{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func matMul(ctx context.Context, out, a, b *tensor.Tensor, transposeA, transposeB bool, epilogue Epilogue) error {
	return MatMul(ctx, out, FactorOf(ViewOf(a), transposeA), FactorOf(ViewOf(b), transposeB), epilogue)
}

func randomMatrix(rng *rand.Rand, rows, columns int, transposed bool) *mat.Dense {
	if transposed {
		rows, columns = columns, rows
	}
	values := make([]float64, rows*columns)
	for i := range values {
		values[i] = float64(1 + rng.IntN(9))
	}
	return mat.NewDense(rows, columns, values)
}

func transposedIf(m *mat.Dense, transposed bool) mat.Matrix {
	if transposed {
		return m.T()
	}
	return m
}

func stored(t testing.TB, dtype tensor.DType, m *mat.Dense) *tensor.Tensor {
	rows, columns := m.Dims()
	return filled(t, dtype, m.RawMatrix().Data, rows, columns)
}

func BenchmarkMatMul(b *testing.B) {
	for _, c := range []struct {
		m, k, n                int
		transposeA, transposeB bool
	}{
		{128, 784, 256, false, false}, {256, 256, 256, false, false}, {1024, 1024, 1024, false, false},
		{128, 784, 256, false, true}, {256, 128, 784, true, false}, {128, 128, 100, false, true},
	} {
		b.Run(fmt.Sprint(c), func(b *testing.B) {
			rng := rand.New(rand.NewPCG(1, 2))
			left := stored(b, tensor.Float32, randomMatrix(rng, c.m, c.k, c.transposeA))
			right := stored(b, tensor.Float32, randomMatrix(rng, c.k, c.n, c.transposeB))
			out := guarded(b, tensor.Float32, c.m, c.n)
			for b.Loop() {
				if err := matMul(b.Context(), out, left, right, c.transposeA, c.transposeB, Epilogue{}); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(2*float64(c.m*c.k*c.n*b.N)/float64(b.Elapsed()), "GFLOP/s")
		})
	}
}
