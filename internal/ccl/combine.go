package ccl

import (
	"context"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// combineBytes is how much one part of [Combine] reads.
const combineBytes = 256 << 10

// Combine is an all-reduce for a caller that holds every member's operands, and wants each result once. The terms are those
// of the first total in order of rank, then those of the second, and so on. If asked, it says which totals are finite.
func Combine(ctx context.Context, reduction Reduction, totals, terms []*tensor.Tensor, check bool) (finite []bool, _ error) {
	type piece struct{ total, start, stop int }
	members := len(terms) / len(totals)
	var parts [][]piece
	room := 0
	for i, total := range totals {
		size, step := len(total.Bytes()), max(combineBytes/members/len(cacheLine{}), 64)*len(cacheLine{})
		for start := 0; start < size; start += step {
			p := piece{i, start, min(start+step, size)}
			if room <= 0 {
				parts, room = append(parts, nil), step
			}
			parts[len(parts)-1], room = append(parts[len(parts)-1], p), room-(p.stop-p.start)
		}
	}
	flawed := make([]atomic.Bool, len(totals))
	cores.Share(ctx, len(parts), func(part int) {
		for _, p := range parts[part] {
			if ctx.Err() != nil {
				return
			}
			dtype, dst := totals[p.total].DType(), totals[p.total].Bytes()[p.start:p.stop]
			r := takeReducer(dtype, reduction, members)
			r.outputs = append(r.outputs, dst)
			for _, term := range terms[p.total*members:][:members] {
				r.inputs = append(r.inputs, term.Bytes()[p.start:p.stop])
			}
			r.run()
			r.release()
			if check && !kernel.Finite(dtype, dst) {
				flawed[p.total].Store(true)
			}
		}
	})
	for i := range flawed {
		finite = append(finite, !flawed[i].Load())
	}
	return finite, ctx.Err()
}
