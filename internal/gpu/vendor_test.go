package gpu_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// A vendor is a driver with products of its own, which it computes on the host.
type vendor struct {
	backend.Driver
	products atomic.Int64
}

func (v *vendor) NewQueue() (backend.Queue, error) {
	q, err := v.Driver.NewQueue()
	return vendorQueue{q, v}, err
}

type vendorQueue struct {
	backend.Queue
	vendor *vendor
}

func place(m backend.Matrices, batch, row, column int) int {
	if m.Transposed {
		row, column = column, row
	}
	return batch*m.Step + row*m.Stride + column
}

func (q vendorQueue) wait() error { return kit.Must(q.Mark()).Wait() }

func (q vendorQueue) Multiply(p backend.Product) (err error) {
	q.vendor.products.Add(1)
	var pinned [][]byte
	read := func(m backend.Matrices, rows, columns int) []float32 {
		length := place(m, p.Batch-1, rows-1, columns-1) + 1
		data := kit.Must(q.vendor.Pin(4 * length))
		pinned, err = append(pinned, data), errors.Join(err, q.Read(data, m.Memory, m.Offset), q.wait())
		return unsafe.Slice((*float32)(unsafe.Pointer(&data[0])), length)
	}
	a, b, c := read(p.A, p.Rows, p.Depth), read(p.B, p.Depth, p.Columns), read(p.C, p.Rows, p.Columns)
	for cell := range p.Batch * p.Rows * p.Columns {
		batch, row, column, sum := cell/p.Columns/p.Rows, cell/p.Columns%p.Rows, cell%p.Columns, 0.0
		if p.Accumulate {
			sum = float64(c[place(p.C, batch, row, column)])
		}
		for i := range p.Depth {
			sum += float64(a[place(p.A, batch, row, i)]) * float64(b[place(p.B, batch, i, column)])
		}
		c[place(p.C, batch, row, column)] = float32(sum)
	}
	err = errors.Join(err, q.Write(p.C.Memory, p.C.Offset, pinned[2]), q.wait())
	for _, data := range pinned {
		q.vendor.Unpin(data)
	}
	return err
}

func TestAVendorsProductsTakeThePlaceOfOurs(t *testing.T) {
	kit.SkipIfShort(t)
	v := &vendor{Driver: newSpy(t)}
	d, cpu := deviceOn(t, v, gpu.Settings{}), kit.CPU(t, 0)
	kit.Equal(t, d.Kernels(), "cublas")
	for _, c := range named(t, "dense[1 300 70]", "dense[70 33 9]", "batches that broadcast", "one matrix for a batch", "products of heads",
		"Winograd's method", "pointwise and wide", "a linear loss[300 10]") {
		for _, traced := range []bool{false, true} {
			products := counted(&v.products, func() {
				kit.Equal(t, kit.Must(c.Run(t.Context(), d, traced)), kit.Must(c.Run(t.Context(), cpu, false)), testutil.TensorsWithin(1e-4, 1e-3))
			})
			if products == 0 {
				t.Errorf("%s, traced %t, has none of the vendor's products", c.Name, traced)
			}
		}
	}
}
