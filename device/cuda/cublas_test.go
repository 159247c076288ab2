package cuda

import (
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// multiply gives the product's matrices allocations with these contents, and returns that of C afterwards.
func multiply(t *testing.T, d backend.Driver, p backend.Product, a, b, c []float32) []float32 {
	t.Helper()
	q := kit.Must(d.NewQueue())
	upload := func(values []float32) (backend.Memory, []byte) {
		pinned := pin(t, d, unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values)))
		m := allocate(t, d, len(pinned))
		kit.OK(t, q.Write(m, 0, pinned))
		return m, pinned
	}
	var result []byte
	p.A.Memory, _ = upload(a)
	p.B.Memory, _ = upload(b)
	p.C.Memory, result = upload(c)
	kit.OK(t, q.(backend.Multiplier).Multiply(p))
	kit.OK(t, q.Read(result, p.C.Memory, 0))
	kit.OK(t, wait(q))
	return slices.Clone(unsafe.Slice((*float32)(unsafe.Pointer(&result[0])), len(c)))
}

func place(m backend.Matrices, batch, row, column int) int {
	if m.Transposed {
		row, column = column, row
	}
	return m.Offset/4 + batch*m.Step + row*m.Stride + column
}

func TestProductsInEveryLayout(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 1, Float32)
	random := rand.New(rand.NewPCG(1, 2))
	// draw returns matrices of small whole numbers, whose sums are exact in any order.
	draw := func(batch, rows, columns int, transposed, shared bool) (backend.Matrices, []float32) {
		if transposed {
			rows, columns = columns, rows
		}
		m := backend.Matrices{Offset: 4 * random.IntN(3), Transposed: transposed, Stride: columns + random.IntN(3)}
		if !shared {
			m.Step = rows*m.Stride + random.IntN(3)
		}
		values := make([]float32, m.Offset/4+(batch-1)*m.Step+(rows-1)*m.Stride+columns)
		for i := range values {
			values[i] = float32(random.IntN(19) - 9)
		}
		return m, values
	}
	for choices := range 4 << 5 {
		chosen := func(bit int) bool { return choices>>bit&1 == 1 }
		p := backend.Product{Rows: 1 + random.IntN(5), Columns: 1 + random.IntN(5), Depth: 1 + random.IntN(5), Batch: 1 + choices>>5, Accumulate: chosen(0)}
		var a, b, c []float32
		p.A, a = draw(p.Batch, p.Rows, p.Depth, chosen(1), chosen(2))
		p.B, b = draw(p.Batch, p.Depth, p.Columns, chosen(3), chosen(4))
		p.C, c = draw(p.Batch, p.Rows, p.Columns, false, false)
		want := slices.Clone(c)
		for batch := range p.Batch {
			for cell := range p.Rows * p.Columns {
				row, column := cell/p.Columns, cell%p.Columns
				at := place(p.C, batch, row, column)
				if !p.Accumulate {
					c[at] = float32(math.NaN())
					want[at] = 0
				}
				for i := range p.Depth {
					want[at] += a[place(p.A, batch, row, i)] * b[place(p.B, batch, i, column)]
				}
			}
		}
		kit.Equal(t, multiply(t, d, p, a, b, c), want)
	}
}

func TestEachPrecisionReachesCuBLAS(t *testing.T) {
	UseStandIn(t)
	x := backend.Matrices{Stride: 1}
	p := backend.Product{A: x, B: x, C: x, Rows: 1, Columns: 1, Depth: 1, Batch: 1}
	for precision, want := range map[Precision]float32{Float32: 2 - 0x1p-23, TF32: 2 - 0x1p-10, BFloat16: 2 - 0x1p-7} {
		kit.Equal(t, multiply(t, mustOpen(t, 0, precision), p, []float32{2 - 0x1p-23}, []float32{1}, []float32{0}), []float32{want})
	}
}

func TestProductsThatCuBLASWouldGetWrongAreRefused(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 0, Float32)
	q := kit.Must(d.NewQueue()).(backend.Multiplier)
	x := backend.Matrices{Memory: allocate(t, d, 4), Stride: 1}
	kit.Error(t, q.Multiply(backend.Product{A: x, B: x, C: x, Rows: 1<<32 + 1, Columns: 1, Depth: 1, Batch: 1}), tensor.InvalidArgument, "at most")
	kit.Error(t, q.Multiply(backend.Product{A: x, B: x, C: x, Rows: 1, Columns: 1, Depth: 1, Batch: 2}), tensor.Internal, "one matrix")
}

func TestOurOwnProductsNeedNoCuBLAS(t *testing.T) {
	UseStandIn(t)
	t.Setenv("LOCKSTEP_CUBLAS", filepath.Join(t.TempDir(), "none.so"))
	_, multiplies := kit.Must(mustOpen(t, 0, ownProducts).NewQueue()).(backend.Multiplier)
	kit.Equal(t, multiplies, false)
}
