package kernel

import (
	"bytes"
	"context"
	"math"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// AllFinite reports whether a float tensor holds neither a NaN nor an infinity. Once ctx has ended, the answer is rubbish.
func AllFinite(ctx context.Context, t *tensor.Tensor) bool {
	const partBytes = 256 << 10
	data := t.Bytes()
	if len(data) <= partBytes {
		return Finite(t.DType(), data)
	}
	var flawed atomic.Bool
	cores.Share(ctx, ceilDiv(len(data), partBytes), func(part int) {
		if ctx.Err() == nil && !Finite(t.DType(), data[part*partBytes:min((part+1)*partBytes, len(data))]) {
			flawed.Store(true)
		}
	})
	return !flawed.Load()
}

// Finite is [AllFinite] for a run of elements, on one core. Those of a type that has no arithmetic count as finite.
func Finite(dtype tensor.DType, data []byte) bool {
	if dtype != tensor.Float32 && dtype != tensor.Float64 {
		return true
	}
	w := takeWorkspace(dtype)
	defer w.release()
	return w.finite(data, 1, len(data), 0)
}

// finite is [Finite] for rows of so many bytes, which lie stride bytes apart.
func (w *workspace) finite(data []byte, rows, length, stride int) bool {
	for row := range rows {
		for part := range slices.Chunk(data[row*stride:][:length], maxRun*w.size) {
			if !w.finiteRun(part) {
				return false
			}
		}
	}
	return true
}

const flawBytes = 128

func (w *workspace) finiteRun(data []byte) bool {
	if flaws := active.flaws[w.dtype]; flaws != nil && len(data) >= flawBytes {
		w.flawed = false
		flaws(&w.flawed, &data[0], len(data)/flawBytes)
		flaws(&w.flawed, &data[len(data)-flawBytes], 1) // which may overlap the others
		return !w.flawed
	}
	// Zero times a finite number is a zero, and times any other a NaN, which then sticks.
	products, zero := w.area(forEdge, min(len(data), 4096)), w.area(forBias, w.size)
	clear(products)
	clear(zero)
	for part := range slices.Chunk(data, 4096) {
		active.loops[MulAdd][w.dtype](&products[0], &part[0], &zero[0], &products[0], len(part)/w.size, 0b10)
	}
	return bytes.Count(products, zero[:1]) == len(products)
}

// MarkFinite sets a float scalar to a number that is finite or not, so that it can stand in for what was checked.
func MarkFinite(scalar *tensor.Tensor, finite bool) {
	clear(scalar.Bytes())
	if !finite {
		copy(scalar.Bytes(), Element(scalar.DType(), math.NaN()))
	}
}
