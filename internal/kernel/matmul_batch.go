package kernel

import (
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// groupBytes bounds the small matrices that go through the tiles together, and are to stay in the first-level cache.
const groupBytes = 24 << 10

// runBatch is run for each matrix of a batch.
func (mul *multiplication) runBatch(batch tensor.Shape, aStrides, bStrides []int) {
	count, size := batch.Len(), mul.dtype.Size()
	parts := min(count, partsFor(mul.ctx, count*mul.cost()))
	group := groupBytes / size / (mul.m*mul.k + mul.k*mul.n + mul.m*mul.n)
	row := newWalk(batch, aStrides, bStrides).row // of matrices that lie evenly apart
	cores.Share(mul.ctx, parts, func(part int) {
		w := takeWorkspace(mul.dtype)
		defer w.release()
		own := w.multiply(mul.ctx, mul.b, mul.n, mul.k, mul.strips[0])
		own.bias, own.relu = mul.bias, mul.relu
		whole := own.cut(1)
		for index, stop := count*part/parts, count*(part+1)/parts; index < stop && mul.ctx.Err() == nil; {
			own.strips[0].c.data = mul.strips[0].c.data[index*mul.m*mul.n*size:]
			own.strips[0].a.data = mul.strips[0].a.data[offsetOf(index, batch, aStrides)*size:]
			own.b.data = mul.b.data[offsetOf(index, batch, bStrides)*size:]
			done := 1
			switch {
			case group > 0 && mul.k <= longestChain && !own.dots():
				done = min(group, stop-index, row.length-index%row.length)
				own.computeGroup(w, done, row.steps[0]*size, row.steps[1]*size)
			case parts == count: // so it may be worth several cores
				own.run()
			default:
				for i := range whole.count() {
					own.compute(w, whole.part(i), nil)
				}
			}
			index += done
		}
	})
}

// computeGroup computes some small products whose operands lie so many bytes apart. Setting up each would take longer than
// its arithmetic.
func (mul *multiplication) computeGroup(w *workspace, count, aPlane, bPlane int) {
	s, panel, width := &mul.strips[0], 2*w.tiler().vector, mul.n*w.size
	p := product{
		c: s.c.data, a: s.a.data, b: mul.b.data, bias: mul.bias, relu: mul.relu,
		rows: mul.m, width: width, depth: mul.k, segments: 1,
		cRow: width, bStep: mul.b.stride * w.size, bPanel: panel,
		planes: count, cPlane: mul.m * width, aPlane: aPlane, bPlane: bPlane,
	}
	p.aRow, p.aStep = s.a.steps(w.size)
	if mul.b.transposed || width%w.tiler().vector != 0 {
		p.bStep, p.bPanel, p.bPlane = panel, mul.k*panel, ceilDiv(width, panel)*mul.k*panel
		p.b = w.area(forRight, count*p.bPlane)
		for plane := range count {
			b := mul.b
			b.data = b.data[plane*bPlane:]
			w.packInto(p.b[plane*p.bPlane:], b, 0, 0, mul.k, mul.n)
		}
	}
	w.compute(&p)
}
