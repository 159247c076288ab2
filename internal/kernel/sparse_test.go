package kernel

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// forEachSparseSet is forEachInstructionSet for those that can skip zeros.
func forEachSparseSet(t *testing.T, test func(*testing.T)) {
	forEachInstructionSet(t, func(t *testing.T) {
		if active.tilers[tensor.Float32].sparse == nil {
			t.Skip("these kernels skip no zeros")
		}
		test(t)
	})
}

// withSparseLoops runs f with each of the active set's sparse loops replaced, or with none if replace is nil.
func withSparseLoops(replace func(sparseLoop) sparseLoop, f func()) {
	defer func(before *instructionSet) { active = before }(active)
	own := active.tilers[tensor.Float32].sparse
	active = new(*active)
	t := &active.tilers[tensor.Float32]
	t.sparse = nil
	for i := 0; replace != nil && i < len(own); i++ {
		t.sparse = append(t.sparse, replace(own[i]))
	}
	f()
}

func skipsZeros(f func()) bool {
	var ran atomic.Bool
	withSparseLoops(func(loop sparseLoop) sparseLoop {
		return func(job *sparseJob) {
			ran.Store(true)
			loop(job)
		}
	}, f)
	return ran.Load()
}

// checkSkipping holds a product that must skip zeros to the bits of the tiles.
func checkSkipping(t *testing.T, what string, outs []*tensor.Tensor, multiply func(context.Context) error) {
	t.Helper()
	var wants []*tensor.Tensor
	withSparseLoops(nil, func() {
		if err := multiply(t.Context()); err != nil {
			t.Fatal(err)
		}
	})
	for _, out := range outs {
		want := guarded(t, out.DType(), out.Shape()...)
		copy(want.Bytes(), out.Bytes())
		Fill(out.Bytes(), []byte{0xa5})
		wants = append(wants, want)
	}
	forEachThreadCount(t, func(ctx context.Context) {
		var err error
		if !skipsZeros(func() { err = multiply(ctx) }) {
			t.Fatalf("%s: no zeros were skipped", what)
		}
		for i := range outs {
			checkBits(ctx, t, what, err, outs[i], wants[i])
		}
	})
}

// sparseArray has zeros of both signs in most places. Some of its rows have nothing else, and some have none.
func sparseArray(rng *rand.Rand, rows, columns int) array {
	a := randomArray(rng, tensor.Float32, rows, columns)
	for row := range rows {
		zeros := 0.85
		if row%23 == 11 {
			zeros = oneOf(rng, 0.0, 1)
		}
		for i := row * columns; i < (row+1)*columns; i++ {
			if rng.Float64() < zeros {
				a.values[i] = math.Copysign(0, a.values[i])
			}
		}
	}
	return a
}

// spoil gives the operands what could make a skipped term matter.
func spoil(rng *rand.Rand, kind int, a, b array) {
	switch kind {
	case 1: // a zero times one of these is a NaN
		for range 3 {
			b.values[rng.IntN(len(b.values))] = oneOf(rng, math.Inf(1), math.Inf(-1), math.NaN())
		}
	case 2: // each product rounds to a zero of its own sign
		for _, values := range [][]float64{a.values, b.values} {
			for i := range values {
				values[i] *= 0x1p-100
			}
		}
	case 3:
		for i := 0; i < len(a.values); i += 1 + rng.IntN(len(a.values)) {
			a.values[i] = oneOf(rng, math.Inf(1), math.NaN(), 0x1p-149)
		}
	}
}

func TestSkippingZerosChangesNoBit(t *testing.T) {
	forEachSparseSet(t, func(t *testing.T) {
		for seed := range trials(80, 8) {
			rng := rand.New(rand.NewPCG(uint64(seed), 11))
			rows, k, n := []int{130 + rng.IntN(20)}, 64+rng.IntN(140), 64+rng.IntN(150)
			switch seed % 5 {
			case 1: // several strips
				rows = []int{50, 0, 1, 7, 80 + rng.IntN(9)}
			case 2: // several chains
				rows, k = []int{48}, 1025+rng.IntN(1200)
			case 3: // several bands
				rows, k, n = []int{513 + rng.IntN(600)}, 64, 64+rng.IntN(16)
			}
			b, epilogue := randomArray(rng, tensor.Float32, k, n), randomEpilogue(t, rng, tensor.Float32, n)
			var lefts []Factor
			var outs []*tensor.Tensor
			for _, m := range rows {
				a := sparseArray(rng, m, k)
				spoil(rng, seed%4, a, b)
				lefts, outs = append(lefts, a.factor(t, rng, rng.IntN(2) == 0)), append(outs, guarded(t, tensor.Float32, m, n))
			}
			right := b.factor(t, rng, rng.IntN(2) == 0)
			checkSkipping(t, fmt.Sprintf("seed %d: %v×%d×%d", seed, rows, k, n), outs, func(ctx context.Context) error {
				return StackedMatMul(ctx, outs, lefts, right, epilogue)
			})
		}
	})
}

func TestSkippingZerosChangesNoSumOfProducts(t *testing.T) {
	forEachSparseSet(t, func(t *testing.T) {
		for seed := range trials(24, 4) {
			rng := rand.New(rand.NewPCG(uint64(seed), 12))
			m, n := 100+rng.IntN(60), 80+rng.IntN(120)
			var pairs []Factor
			for i := range oneOf(rng, 2, 3, 5) {
				k := 64 + rng.IntN(100)
				if i > 1 {
					k = oneOf(rng, 0, 9, k, 1100)
				}
				a, b := sparseArray(rng, m, k), randomArray(rng, tensor.Float32, k, n)
				if k > 0 {
					spoil(rng, seed%4, a, b)
				}
				pairs = append(pairs, a.factor(t, rng, rng.IntN(4) > 0), b.factor(t, rng, rng.IntN(4) == 0))
			}
			out := guarded(t, tensor.Float32, m, n)
			checkSkipping(t, fmt.Sprintf("seed %d", seed), []*tensor.Tensor{out}, func(ctx context.Context) error {
				_, err := SumOfMatMuls(ctx, out, pairs, false)
				return err
			})
		}
	})
}

// Parts of most widths come about only on many cores.
func TestEverySparseLoopGivesThePlainSums(t *testing.T) {
	forEachSparseSet(t, func(t *testing.T) {
		w := takeWorkspace(tensor.Float32)
		defer w.release()
		rng := rand.New(rand.NewPCG(1, 13))
		for i, loop := range w.tiler().sparse {
			const rows = 13
			columns := (i + 1) * w.lanes()
			a, b := sparseArray(rng, rows, sparseDepth), randomArray(rng, tensor.Float32, sparseDepth, columns)
			packed := w.pack(forRight, matrix{data: b.tensor(t).Bytes(), stride: columns}, 0, 0, sparseDepth, columns)
			out := guarded(t, tensor.Float32, rows, columns)
			loop(&sparseJob{
				c: &out.Bytes()[0], a: &a.tensor(t).Bytes()[0], b: &packed[0], start: &noSums[0],
				rows: rows, cRow: columns * w.size, aRow: sparseDepth * w.size, levels: math.MaxUint64,
			})
			if !bytes.Equal(out.Bytes(), a.times(b).tensor(t).Bytes()) {
				t.Errorf("the loop of %d vectors is wrong", i+1)
			}
		}
	})
}

func TestOnlyProductsWithManyZerosSkipThem(t *testing.T) {
	forEachSparseSet(t, func(t *testing.T) {
		const size = 128
		rng := rand.New(rand.NewPCG(1, 14))
		b, out := randomArray(rng, tensor.Float32, size, size).tensor(t), guarded(t, tensor.Float32, size, size)
		for zeros, want := range map[int]bool{0: false, size / 4: false, size * 3 / 4: true, size: true} {
			a := randomArray(rng, tensor.Float32, size, size)
			for row := range slices.Chunk(a.values, size) {
				for _, i := range rng.Perm(size)[:zeros] {
					row[i] = 0
				}
			}
			var err error
			if got := skipsZeros(func() { err = matMul(t.Context(), out, a.tensor(t), b, false, false, Epilogue{}) }); got != want || err != nil {
				t.Errorf("with %d zeros in %d, skipping is %v, with error %v", zeros, size, got, err)
			}
		}
	})
}

func TestRowsOfZerosAtRegularStepsDoNotMakeAMatrixSparse(t *testing.T) {
	forEachSparseSet(t, func(t *testing.T) {
		const m, k, n = 512, 64, 64
		rng := rand.New(rand.NewPCG(1, 16))
		b, out := randomArray(rng, tensor.Float32, k, n).tensor(t), guarded(t, tensor.Float32, m, n)
		for _, period := range []int{4, 8, 16, 32} {
			a := randomArray(rng, tensor.Float32, m, k)
			for row := 0; row < m; row += period {
				clear(a.values[row*k:][:k])
			}
			var err error
			if skipsZeros(func() { err = matMul(t.Context(), out, a.tensor(t), b, false, false, Epilogue{}) }) || err != nil {
				t.Errorf("with one row of zeros in %d, they were skipped, or the error is %v", period, err)
			}
		}
	})
}

// BenchmarkSkippingZeros reports the speed over that of the tiles, on one core.
func BenchmarkSkippingZeros(b *testing.B) {
	const m, k, n = 256, 512, 256
	for _, percent := range []int{50, 70, 90} {
		b.Run(fmt.Sprint(percent, "%"), func(b *testing.B) {
			rng := rand.New(rand.NewPCG(1, 15))
			values := randomArray(rng, tensor.Float32, m, k).values
			for _, i := range rng.Perm(m * k)[:m*k*percent/100] {
				values[i] = 0
			}
			left, right := filled(b, tensor.Float32, values, m, k), stored(b, tensor.Float32, randomMatrix(rng, k, n, true))
			ctx, out := cores.WithLimit(b.Context(), 1), guarded(b, tensor.Float32, m, n)
			var elapsed time.Duration
			multiply := func() {
				start := time.Now()
				if err := matMul(ctx, out, left, right, false, true, Epilogue{}); err != nil {
					b.Fatal(err)
				}
				elapsed = time.Since(start)
			}
			var ratios []float64
			for b.Loop() {
				withSparseLoops(nil, multiply)
				tiles := elapsed
				multiply()
				ratios = append(ratios, float64(tiles)/float64(elapsed))
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "skipping/tiles")
		})
	}
}
