package kernel

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// The uses of a workspace's memory that can be alive together.
const (
	forRight = iota
	forLeft
	forEdge
	forBias
	forPartials
	purposes
)

// A workspace is the scratch memory of one kernel call, or of one part of it.
type workspace struct {
	areas          [purposes][]byte
	dtype          tensor.DType
	size           int // of an element
	tile           tileJob
	pool           poolJob
	links          []boundLink
	multiplication multiplication
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func takeWorkspace(dtype tensor.DType) *workspace {
	w := workspaces.Get().(*workspace)
	w.dtype, w.size = dtype, dtype.Size()
	return w
}

func (w *workspace) release() {
	clear(w.links) // they and the jobs point into tensors
	w.tile, w.pool, w.multiplication, w.links = tileJob{}, poolJob{}, multiplication{}, w.links[:0]
	workspaces.Put(w)
}

// area returns memory full of rubbish, which is the caller's until the next call with the same purpose.
func (w *workspace) area(purpose, size int) []byte {
	if len(w.areas[purpose]) < size {
		w.areas[purpose] = memory.New(roundUp(size, 4096)) // which also aligns it to cache lines
	}
	return w.areas[purpose][:size]
}

// sharedParts is how many parts of a large kernel are offered to idle replicas.
const sharedParts = 8

// inParts splits count items into runs that depend on nothing else, and gives each a workspace. Idle replicas may
// take some.
func inParts(ctx context.Context, dtype tensor.DType, count int, work func(w *workspace, part, start, stop int)) error {
	parts := min(count, sharedParts)
	spin.Share(parts, func(part int) {
		w := takeWorkspace(dtype)
		defer w.release()
		work(w, part, count*part/parts, count*(part+1)/parts)
	})
	return ctx.Err()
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
