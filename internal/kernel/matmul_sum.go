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

// sumBytes bounds the partial sums of one part together, which are to stay near the core.
const sumBytes = 512 << 10

// SumOfMatMuls adds up the products of several pairs of matrices, along the tree of an all-reduce. It does so a block at
// a time, so no product is ever whole. If asked, it reports whether the sum is finite.
func SumOfMatMuls(ctx context.Context, out *tensor.Tensor, pairs []Factor, check bool) (finite bool, _ error) {
	_, m, n := splitMatrices(out.Shape())
	terms, strips := make([]multiplication, len(pairs)/2), make([]strip, len(pairs)/2)
	cost, widest := 0, n
	for i := range terms {
		a, b := &pairs[2*i], &pairs[2*i+1]
		if a.Shape.Len() == 0 { // an empty shard's
			continue
		}
		strips[i] = strip{a: a.matrix(), rows: m}
		terms[i] = multiplication{ctx: ctx, dtype: out.DType(), strips: strips[i : i+1], b: b.matrix(), m: m, n: n, k: a.Shape[1]}
		terms[i].sparse = terms[i].isSparse()
		// The second of two leaves can be added to the first as it leaves the registers.
		terms[i].adds = i%2 == 1 && terms[i].k <= terms[i].blockDepth()
		cost, widest = cost+terms[i].cost(), min(widest, terms[i].widest())
	}
	g := cutSum(out.DType(), m, n, widest, len(terms), threadsFor(ctx, cost))
	var flawed atomic.Bool
	cores.Share(ctx, g.count(), func(index int) {
		if !sumPart(ctx, out, terms, g.part(index), check) {
			flawed.Store(true)
		}
	})
	return !flawed.Load(), ctx.Err()
}

// cutSum returns a grid of parts that are near to square, since each packs its share of both operands. Each core has rows of
// its own, as it does when it updates the weight and multiplies by its transpose. A part has at most widest panels.
func cutSum(dtype tensor.DType, m, n, widest, terms, threads int) grid {
	panel := 2 * active.tilers[dtype].vector / dtype.Size()
	elements := min(sumBytes/dtype.Size()/bits.Len(uint(terms-1)), ceilDiv(m*n, threads))
	g := grid{m: m, n: n}
	for down, across := threads, ceilDiv(n, widest*panel); ; {
		g.rows, g.columns = roundUp(ceilDiv(m, down), panel), roundUp(ceilDiv(n, across), panel)
		switch {
		case g.rows*g.columns <= elements || max(g.rows, g.columns) == panel:
			return g
		case g.columns > g.rows:
			across += max(across/8, 1)
		default:
			down += threads * max(down/threads/8, 1)
		}
	}
}

// A partialSum computes a part of a sum of products.
type partialSum struct {
	*workspace
	ctx context.Context
	rectangle
}

func sumPart(ctx context.Context, out *tensor.Tensor, terms []multiplication, r rectangle, check bool) (finite bool) {
	s, spare := partialSum{takeWorkspace(out.DType()), ctx, r}, takeWorkspace(out.DType())
	defer s.release()
	defer spare.release()
	dst := matrix{data: out.Bytes(), stride: lastAxis(out)}
	dst.data = dst.from(r.top, r.left, s.size)
	s.sum(dst, spare.area(forPartials, bits.Len(uint(len(terms)-1))*r.rows*r.columns*s.size), terms)
	return !check || spare.finite(dst.data, r.rows, r.columns*s.size, dst.stride*s.size)
}

// sum needs as much spare memory as the part for each level of the tree.
func (s *partialSum) sum(dst matrix, spare []byte, terms []multiplication) {
	row := s.columns * s.size
	switch {
	case s.ctx.Err() != nil:
	case len(terms) == 2 && terms[1].adds:
		s.sum(dst, nil, terms[:1])
		s.sum(dst, nil, terms[1:])
	case len(terms) > 1:
		left, right := LeftOfTree(len(terms)), matrix{data: spare, stride: s.columns}
		s.sum(dst, spare, terms[:left])
		s.sum(right, spare[s.rows*row:], terms[left:])
		s.addRows(dst, right)
	case terms[0].k == 0:
		for i := range s.rows {
			clear(dst.from(i, 0, s.size)[:row])
		}
	default:
		terms[0].compute(s.workspace, s.rectangle, &dst)
	}
}

func (s *partialSum) addRows(dst, src matrix) {
	rows, length := s.rows, s.columns*s.size
	if dst.stride == src.stride {
		rows, length = 1, rows*length
	}
	for i := range rows {
		to := dst.from(i, 0, s.size)[:length]
		Combine(Add, s.dtype, to, to, src.from(i, 0, s.size)[:length])
	}
}
