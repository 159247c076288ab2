package kernel

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// trials is testkit.Size, whose package imports this one.
func trials(whole, short int) int {
	if testing.Short() {
		return short
	}
	return whole
}

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// forEachThreadCount calls test with contexts whose kernels cut their work for 1, 2, 3 and 8 cores.
func forEachThreadCount(t *testing.T, test func(ctx context.Context)) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	var team cores.Team
	defer team.End()
	for _, threads := range trialThreads() {
		test(cores.WithLimit(cores.WithTeam(t.Context(), &team), threads))
	}
}

func trialThreads() []int {
	if testing.Short() {
		return []int{1, 8}
	}
	return []int{1, 2, 3, 8}
}

// forEachTileShape is forEachInstructionSet, and then once more with tiles as large as those of AVX-512. They take paths of
// their own, which a processor that lacks them would otherwise leave untested.
func forEachTileShape(t *testing.T, test func(*testing.T)) {
	forEachInstructionSet(t, test)
	defer func(before *instructionSet) { active = before }(active)
	active = new(*active)
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
		active.tilers[dtype] = enlarged(active.tilers[dtype])
	}
	t.Run("large tiles", test)
}

// enlarged makes tiles of up to 14 rows of 64-byte vectors out of a tiler's smallest.
func enlarged(small tiler) tiler {
	large := tiler{vector: 64, dots: small.dots}
	loop := func(rows, width int) tileLoop {
		return func(job *tileJob) {
			for i := range job.tiles * rows {
				tile, row := i/rows, i%rows
				for left := 0; left < width; left += small.vector {
					part := *job
					part.tiles, part.c = 1, at[byte](job.c, tile*job.cTile+row*job.cRow+left)
					part.a, part.b = at[byte](job.a, tile*job.aTile+row*job.aRow), at[byte](job.b, tile*job.bTile+left)
					if job.bias != nil {
						part.bias = at[byte](job.bias, tile*job.biasTile+left)
					}
					small.narrow[0](&part)
				}
			}
		}
	}
	for rows := 1; rows <= 14; rows++ {
		large.narrow, large.wide = append(large.narrow, loop(rows, large.vector)), append(large.wide, loop(rows, 2*large.vector))
	}
	return large
}

// An array is the elements of a shape in row-major order, each of which its type holds exactly.
type array struct {
	dtype  tensor.DType
	shape  tensor.Shape
	values []float64
}

// randomArray gives a float32 16 bits. Its products then need rounding, but their sums are exact in a float64.
func randomArray(rng *rand.Rand, dtype tensor.DType, shape ...int) array {
	a := array{dtype, shape, make([]float64, tensor.Shape(shape).Len())}
	for i := range a.values {
		a.values[i] = 2*rng.Float64() - 1
		if dtype == tensor.Float32 {
			a.values[i] = math.Ceil(a.values[i]*(1<<15)+0.5) / (1 << 15)
		}
	}
	return a
}

func (a array) round(x float64) float64 {
	if a.dtype == tensor.Float32 {
		return float64(float32(x))
	}
	return x
}

func (a array) tensor(t *testing.T) *tensor.Tensor { return filled(t, a.dtype, a.values, a.shape...) }

// scattered returns the array as a transposed slice of a larger one, whose other elements are NaN. The given axis is the
// one that lies in order.
func (a array) scattered(t *testing.T, rng *rand.Rand, inner int) View {
	order := append(slices.DeleteFunc(rng.Perm(len(a.shape)), func(axis int) bool { return axis == inner }), inner)
	sliced := rng.IntN(2) == 0
	if !sliced {
		slices.Sort(order[:len(order)-1])
	}
	whole, back := make(tensor.Shape, len(order)), make([]int, len(order))
	for i, axis := range order {
		whole[i], back[axis] = a.shape[axis], i
		if sliced {
			whole[i] += rng.IntN(3)
		}
	}
	if last := len(whole) - 1; sliced && whole[:last].Len() < 300 && rng.IntN(2) == 0 {
		stride := []int{conflictingStride, oneSetStride}[rng.IntN(2)]
		whole[last] = roundUp(whole[last], stride/a.dtype.Size())
	}
	l := Dense(whole).Transpose(back)
	for axis, length := range a.shape {
		l = l.Slice(axis, rng.IntN(l.Shape[axis]-length+1), length)
	}
	values := slices.Repeat([]float64{math.NaN()}, whole.Len())
	for i, value := range a.values {
		values[l.Offset+offsetOf(i, l.Shape, l.Strides)] = value
	}
	return View{filled(t, a.dtype, values, whole...), l}
}

// factor is scattered for matrices, which lie row by row unless they are transposed.
func (a array) factor(t *testing.T, rng *rand.Rand, transposed bool) Factor {
	inner := len(a.shape) - 1
	if transposed {
		inner--
	}
	return Factor{View: a.scattered(t, rng, inner)}
}

// dot adds products in the order that all kernels promise: in chains, whose sums form a balanced tree.
func (a array) dot(row, column []float64, chain int, fused bool) (sum float64) {
	if len(row) > chain {
		half := ceilDiv(len(row), chain) / 2 * chain
		return a.round(a.dot(row[:half], column[:half], chain, fused) + a.dot(row[half:], column[half:], chain, fused))
	}
	for i, x := range row {
		if fused {
			sum = a.round(math.FMA(x, column[i], sum))
		} else {
			sum = a.round(a.round(float64(x*column[i])) + sum)
		}
	}
	return sum
}

// times is the plain product in the active instruction set, for operands of one rank.
func (a array) times(b array) array {
	batchA, m, k := splitMatrices(a.shape)
	batchB, _, n := splitMatrices(b.shape)
	batch := slices.Clone(batchA)
	for axis := range batch {
		batch[axis] = max(batch[axis], batchB[axis])
	}
	c := array{a.dtype, append(slices.Clone(batch), m, n), make([]float64, batch.Len()*m*n)}
	if k == 0 {
		return c
	}
	column, chain, fused := make([]float64, k), evenly(k, longestChain, 16), active.name != "go"
	for index := range batch.Len() {
		left := a.values[offsetOf(index, batch, broadcastStrides(batchA, batch))*m*k:]
		right := b.values[offsetOf(index, batch, broadcastStrides(batchB, batch))*k*n:]
		for j := range n {
			for i := range column {
				column[i] = right[i*n+j]
			}
			for i := range m {
				c.values[(index*m+i)*n+j] = a.dot(left[i*k:][:k], column, chain, fused)
			}
		}
	}
	return c
}

// through applies an epilogue in place.
func (a array) through(e Epilogue) array {
	if e.Bias != nil {
		bias := floats(e.Bias)
		for i := range a.values {
			a.values[i] = a.round(a.values[i] + bias[i%len(bias)])
		}
	}
	for i := 0; e.Relu && i < len(a.values); i++ {
		a.values[i] = max(a.values[i], 0)
	}
	return a
}

func randomEpilogue(t *testing.T, rng *rand.Rand, dtype tensor.DType, n int) Epilogue {
	return Epilogue{Bias: oneOf(rng, nil, randomArray(rng, dtype, n).tensor(t)), Relu: rng.IntN(3) == 0}
}

// checkBits also fills got with rubbish, so that it can take the next result.
func checkBits(ctx context.Context, t *testing.T, what string, err error, got, want *tensor.Tensor) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
	if !bytes.Equal(got.Bytes(), want.Bytes()) {
		g, w, i := floats(got), floats(want), 0
		for i < len(g)-1 && math.Float64bits(g[i]) == math.Float64bits(w[i]) {
			i++
		}
		t.Fatalf("%s, as %v on %d threads: element %d is %v, want %v", what, got.DType(), cores.Threads(ctx), i, g[i], w[i])
	}
	Fill(got.Bytes(), []byte{0xa5})
}

func randomFloatType(rng *rand.Rand) tensor.DType {
	return oneOf(rng, tensor.Float32, tensor.Float32, tensor.Float32, tensor.Float64)
}

// productSizes draws m, k and n for each kind of product that has a path of its own.
var productSizes = []func(rng *rand.Rand) (m, k, n int){
	func(r *rand.Rand) (_, _, _ int) { return 1 + r.IntN(30), 1 + r.IntN(40), 1 + r.IntN(70) },           // small
	func(r *rand.Rand) (_, _, _ int) { return 1 + r.IntN(4), 200 + r.IntN(200), 200 + r.IntN(100) },      // few rows
	func(r *rand.Rand) (_, _, _ int) { return 1 + r.IntN(4), 16 * (1 + r.IntN(20)), 16 + 16*r.IntN(16) }, // in whole tiles
	func(r *rand.Rand) (_, _, _ int) { return 1 + r.IntN(7), 30 + r.IntN(20), 2304 + 16*r.IntN(9) },      // streamed
	func(r *rand.Rand) (_, _, _ int) { return 1 + r.IntN(6), 1025 + r.IntN(2500), 1 + r.IntN(50) },       // several chains
	func(r *rand.Rand) (_, _, _ int) { return 20 + r.IntN(40), 50 + r.IntN(100), 70 + r.IntN(130) },      // packed blocks
	func(r *rand.Rand) (_, _, _ int) { return 2049 + r.IntN(99), 1 + r.IntN(20), 1 + r.IntN(20) },        // several bands
	func(r *rand.Rand) (_, _, _ int) { return 13 + r.IntN(9), 500 + r.IntN(600), 33 + r.IntN(40) },       // several blocks deep
}

func TestEveryPathOfAProductGivesThePlainBits(t *testing.T) {
	forEachTileShape(t, func(t *testing.T) {
		for seed := range len(productSizes) * trials(8, 2) {
			rng, turn := rand.New(rand.NewPCG(uint64(seed), 1)), seed/len(productSizes)
			m, k, n := productSizes[seed%len(productSizes)](rng)
			dtype := randomFloatType(rng)
			a, b, epilogue := randomArray(rng, dtype, m, k), randomArray(rng, dtype, k, n), randomEpilogue(t, rng, dtype, n)
			left, right := a.factor(t, rng, turn&2 != 0), b.factor(t, rng, turn&1 != 0)
			want, out := a.times(b).through(epilogue).tensor(t), guarded(t, dtype, m, n)
			what := fmt.Sprintf("seed %d: %v times %v", seed, left.Layout, right.Layout)
			forEachThreadCount(t, func(ctx context.Context) {
				checkBits(ctx, t, what, MatMul(ctx, out, left, right, epilogue), out, want)
			})
		}
	})
}

func TestHowAProductIsCutChangesNoBit(t *testing.T) {
	sizes := [][3]int{{400, 200, 130}, {100, 150, 1100}, {9, 700, 2100}, {300, 1100, 40}}
	for seed, size := range sizes[:trials(len(sizes), 1)] {
		rng := rand.New(rand.NewPCG(uint64(seed), 2))
		a, b := randomArray(rng, tensor.Float32, size[0], size[1]), randomArray(rng, tensor.Float32, size[1], size[2])
		left, right, epilogue := a.factor(t, rng, seed == 1), b.factor(t, rng, seed == 2), randomEpilogue(t, rng, a.dtype, size[2])
		want, out := guarded(t, a.dtype, size[0], size[2]), guarded(t, a.dtype, size[0], size[2])
		if err := matMul(cores.WithLimit(t.Context(), 1), want, a.tensor(t), b.tensor(t), false, false, epilogue); err != nil {
			t.Fatal(err)
		}
		forEachThreadCount(t, func(ctx context.Context) {
			checkBits(ctx, t, fmt.Sprint(size), MatMul(ctx, out, left, right, epilogue), out, want)
		})
	}
}

func TestBatchesOfProductsGiveThePlainBits(t *testing.T) {
	forEachTileShape(t, func(t *testing.T) {
		for seed := range trials(80, 12) {
			rng := rand.New(rand.NewPCG(uint64(seed), 3))
			m, k, n := 1+rng.IntN(12), 1+rng.IntN(36), oneOf(rng, 1+rng.IntN(40), 16, 32)
			batchA := []int{1 + rng.IntN(5), 1 + rng.IntN(9)}
			switch seed % 10 {
			case 1: // too large for a group, and each worth a core
				m, k, n, batchA = 40+m, 70+k, 60+n, []int{1, 2 + rng.IntN(2)}
			case 2:
				m, k, batchA = 1+m/4, 1024+k, []int{2, 3}
			case 3:
				batchA[1] += 40
			}
			batchB := slices.Clone(batchA)
			for range rng.IntN(3) {
				oneOf(rng, batchA, batchB)[rng.IntN(2)] = 1
			}
			dtype := randomFloatType(rng)
			a, b := randomArray(rng, dtype, append(batchA, m, k)...), randomArray(rng, dtype, append(batchB, k, n)...)
			left, right, epilogue := a.factor(t, rng, rng.IntN(3) == 0), b.factor(t, rng, rng.IntN(2) == 0), randomEpilogue(t, rng, dtype, n)
			if f := oneOf(rng, &left, &right); f.Shape[0] == 1 {
				f.Shape, f.Strides = f.Shape[1:], f.Strides[1:]
			}
			want := a.times(b).through(epilogue).tensor(t)
			out, what := guarded(t, dtype, want.Shape()...), fmt.Sprintf("seed %d: %v times %v", seed, left.Layout, right.Layout)
			forEachThreadCount(t, func(ctx context.Context) {
				checkBits(ctx, t, what, MatMul(ctx, out, left, right, epilogue), out, want)
			})
		}
	})
}

func TestStackedAndPackedProductsGiveThePlainBits(t *testing.T) {
	forEachTileShape(t, func(t *testing.T) {
		packings := 0
		for seed := range trials(32, 6) {
			rng := rand.New(rand.NewPCG(uint64(seed), 4))
			_, k, n := productSizes[[]int{0, 1, 2, 4, 5, 7}[seed%6]](rng)
			dtype := randomFloatType(rng)
			b, epilogue := randomArray(rng, dtype, k, n), randomEpilogue(t, rng, dtype, n)
			right, rows := b.factor(t, rng, seed%4 != 0), 0
			var lefts []Factor
			var outs, wants []*tensor.Tensor
			for range 1 + rng.IntN(5) {
				a := randomArray(rng, dtype, oneOf(rng, 0, 1, 1, 2, 9), k)
				lefts, rows = append(lefts, a.factor(t, rng, rng.IntN(5) == 0)), rows+a.shape[0]
				outs, wants = append(outs, guarded(t, dtype, a.shape[0], n)), append(wants, a.times(b).through(epilogue).tensor(t))
			}
			multiply := func(ctx context.Context, b Factor) {
				err := StackedMatMul(ctx, outs, lefts, b, epilogue)
				for i := range outs {
					checkBits(ctx, t, fmt.Sprintf("seed %d: strip %d, with %d bytes packed", seed, i, len(b.Packed)), err, outs[i], wants[i])
				}
			}
			forEachThreadCount(t, func(ctx context.Context) {
				multiply(ctx, right)
				if size := PackedSize(rows, right); size > 0 {
					packed := Factor{right.View, memory.New(size)}
					Fill(packed.Packed, []byte{0xff})
					if err := Pack(ctx, packed.Packed, right); err != nil {
						t.Fatal(err)
					}
					multiply(ctx, packed)
					packings++
				}
			})
		}
		if packings == 0 {
			t.Error("no matrix was packed")
		}
	})
}

// treeSum adds as an all-reduce does: neighbours, then neighbouring pairs, and so on.
func treeSum(terms []array) array {
	for step := 1; step < len(terms); step *= 2 {
		for i := 0; i+step < len(terms); i += 2 * step {
			for j, value := range terms[i+step].values {
				terms[i].values[j] = terms[i].round(terms[i].values[j] + value)
			}
		}
	}
	return terms[0]
}

func TestASumOfProductsFollowsTheTreeOfAnAllReduce(t *testing.T) {
	forEachTileShape(t, func(t *testing.T) {
		for seed := range trials(36, 6) {
			rng := rand.New(rand.NewPCG(uint64(seed), 5))
			dtype, m, n, depths := randomFloatType(rng), 1+rng.IntN(120), 1+rng.IntN(150), []int{0, 1, 2, 5, 17}
			switch seed % 6 {
			case 1:
				m, n, depths = 1+rng.IntN(5), 16*(1+rng.IntN(3)), []int{0, 16, 40, 600, 1100}
			case 2:
				m, n, depths = 200+m, 300+n, []int{0, 1, 2}
			}
			var pairs []Factor
			var terms []array
			for range oneOf(rng, 2, 3, 4, 5, 7, 16) {
				k := oneOf(rng, depths...)
				a, b := randomArray(rng, dtype, m, k), randomArray(rng, dtype, k, n)
				pairs, terms = append(pairs, a.factor(t, rng, rng.IntN(3) > 0), b.factor(t, rng, rng.IntN(3) == 0)), append(terms, a.times(b))
			}
			want, out := treeSum(terms).tensor(t), guarded(t, dtype, m, n)
			forEachThreadCount(t, func(ctx context.Context) {
				finite, err := SumOfMatMuls(ctx, out, pairs, true)
				checkBits(ctx, t, fmt.Sprintf("seed %d: %d terms of %d×%d", seed, len(terms), m, n), err, out, want)
				if !finite {
					t.Fatalf("seed %d: the sum is said not to be finite", seed)
				}
			})
		}
	})
}

func TestASumOfProductsSeesOneElementOverflow(t *testing.T) {
	const m, n = 300, 270
	forEachTileShape(t, func(t *testing.T) {
		out := guarded(t, tensor.Float32, m, n)
		for _, at := range [][2]int{{0, 0}, {m - 1, n - 1}, {m / 2, n - 1}, {m - 1, 3}} {
			column, row := make([]float64, m), make([]float64, n)
			column[at[0]], row[at[1]] = 1e19, 2e19 // so each product is finite
			pair := []Factor{{View: ViewOf(filled(t, tensor.Float32, column, m, 1))}, {View: ViewOf(filled(t, tensor.Float32, row, 1, n))}}
			forEachThreadCount(t, func(ctx context.Context) {
				if finite, err := SumOfMatMuls(ctx, out, slices.Repeat(pair, 2), true); finite || err != nil {
					t.Errorf("an infinity at %v gives %v and %v on %d threads", at, finite, err, cores.Threads(ctx))
				}
			})
		}
	})
}
