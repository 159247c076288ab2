package kernel

import (
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// The uses of a workspace's memory that can be alive together.
const (
	forRight = iota
	forLeft
	forEdge
	forBias
	forPartials
	forCarried
	purposes
)

// A workspace is the scratch memory of one kernel call, or of one part of it.
type workspace struct {
	areas          [purposes][]byte
	large          memory.Scratch // holds the areas that are not kept from call to call
	dtype          tensor.DType
	size           int // of an element
	ways           int // into which a large product is cut for other cores, or 0
	ahead          [2]prefetch
	prefetching    bool
	flawed         bool
	scalars        [2]float64 // for a rowMath
	tile           tileJob
	sparse         sparseJob
	pool           poolJob
	column         columnJob
	transforming   transformJob
	links          []boundLink
	strips         []strip
	multiplication multiplication
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func takeWorkspace(dtype tensor.DType) *workspace {
	w := workspaces.Get().(*workspace)
	w.dtype, w.size, w.ways, w.prefetching = dtype, dtype.Size(), 0, false
	return w
}

func (w *workspace) release() {
	clear(w.links) // they and the jobs point into tensors
	clear(w.strips[:cap(w.strips)])
	clear(w.multiplication.strips)
	w.tile, w.sparse, w.pool, w.links = tileJob{}, sparseJob{}, poolJob{}, w.links[:0]
	w.column, w.transforming = columnJob{}, transformJob{}
	w.multiplication = multiplication{strips: w.multiplication.strips[:0]}
	if !w.large.Empty() {
		w.dropLarge()
	}
	workspaces.Put(w)
}

func (w *workspace) dropLarge() {
	for purpose, area := range w.areas {
		if len(area) > maxKeptArea {
			w.areas[purpose] = nil
		}
	}
	w.large.Release()
}

// maxKeptArea holds a packed block of a product. An area that is larger grows with the operands.
const maxKeptArea = 1 << 20

// area returns memory full of rubbish, which is the caller's until release or the next call with the same purpose. It
// panics with a [memory.ExhaustedError] if there is none.
func (w *workspace) area(purpose, size int) []byte {
	if len(w.areas[purpose]) < size {
		w.areas[purpose] = w.newArea(roundUp(size, 4096))
	}
	return w.areas[purpose][:size]
}

func (w *workspace) newArea(size int) []byte {
	if size <= maxKeptArea {
		return memory.New(size)
	}
	area, err := w.large.Take(size)
	if err != nil {
		panic(err)
	}
	return area
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

// evenly returns the size of the fewest equal blocks, in whole units and at most limit, that cover total.
func evenly(total, limit, unit int) int { return roundUp(ceilDiv(total, ceilDiv(total, limit)), unit) }

func copyRows(dst []byte, dstStride int, src []byte, srcStride, rows, length int) {
	for row := range rows {
		copy(dst[row*dstStride:][:length], src[row*srcStride:])
	}
}
