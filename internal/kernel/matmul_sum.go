package kernel

import (
	"context"
	"math/bits"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// LeftOfTree returns how many of two or more replicas' terms form the left side of the tree that adds them: the largest
// power of two below the count.
func LeftOfTree(count int) int { return 1 << (bits.Len(uint(count-1)) - 1) }

// sumBytes bounds the partial sums of one part together, which are to stay in the second-level cache.
var sumBytes = 128 << 10

// SumOfMatMuls adds up the products of several pairs of matrices, along the tree of an all-reduce. It does so a block at
// a time, so no product is ever whole. If asked, it reports whether the sum is finite.
func SumOfMatMuls(ctx context.Context, out *tensor.Tensor, pairs []Factor, check bool) (finite bool, _ error) {
	_, m, n := splitMatrices(out.Shape())
	terms, strips := make([]multiplication, len(pairs)/2), make([]strip, len(pairs)/2)
	cost := 0
	for i := range terms {
		a, b := &pairs[2*i], &pairs[2*i+1]
		if a.Shape.Len() == 0 { // an empty shard's
			continue
		}
		strips[i] = strip{a: a.matrix(), rows: m}
		terms[i] = multiplication{ctx: ctx, dtype: out.DType(), strips: strips[i : i+1], b: b.matrix(), m: m, n: n, k: a.Shape[1]}
		cost += terms[i].cost()
	}
	g := cutSum(out.DType(), m, n, len(terms), partsFor(ctx, cost))
	var flawed atomic.Bool
	cores.Share(ctx, g.count(), func(index int) {
		if !sumPart(ctx, out, terms, g.part(index), check) {
			flawed.Store(true)
		}
	})
	return !flawed.Load(), ctx.Err()
}

// cutSum returns a grid of parts that are near to square, since each packs its share of both operands.
func cutSum(dtype tensor.DType, m, n, terms, parts int) grid {
	panel := 2 * active.tilers[dtype].vector / dtype.Size()
	elements := min(sumBytes/dtype.Size()/bits.Len(uint(terms-1)), ceilDiv(m*n, parts))
	g := grid{m, n, roundUp(m, panel), roundUp(n, panel)}
	for down, across := 1, 1; g.rows*g.columns > elements && max(g.rows, g.columns) > panel; {
		if g.columns > 2*g.rows || g.rows == panel {
			across += max(across/8, 1)
		} else {
			down += max(down/8, 1)
		}
		g.rows, g.columns = roundUp(ceilDiv(m, down), panel), roundUp(ceilDiv(n, across), panel)
	}
	return g
}

func sumPart(ctx context.Context, out *tensor.Tensor, terms []multiplication, r rectangle, check bool) (finite bool) {
	w, sums := takeWorkspace(out.DType()), takeWorkspace(out.DType())
	defer w.release()
	defer sums.release()
	row := r.columns * w.size
	size := r.rows * row
	room := sums.area(forPartials, (1+bits.Len(uint(len(terms)-1)))*size)
	var sum func(dst, spare []byte, terms []multiplication)
	sum = func(dst, spare []byte, terms []multiplication) {
		switch {
		case ctx.Err() != nil:
		case len(terms) > 1:
			left := LeftOfTree(len(terms))
			sum(dst, spare, terms[:left])
			sum(spare[:size], spare[size:], terms[left:])
			Combine(Add, w.dtype, dst, dst, spare[:size])
		case terms[0].k == 0:
			clear(dst)
		default:
			terms[0].compute(w, r, &matrix{data: dst, stride: r.columns})
		}
	}
	sum(room[:size], room[size:], terms)
	n := lastAxis(out)
	copyRows(out.Bytes()[(r.top*n+r.left)*w.size:], n*w.size, room, row, r.rows, row)
	return !check || Finite(w.dtype, room[:size])
}
