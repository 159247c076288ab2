package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// Costs are in multiply-adds of a product, and say how finely work is cut for other cores. They have no bearing on a result.
const (
	leastPartCost = 1 << 17 // some microseconds
	elementCost   = 16      // of an element that is moved, or goes through a simple loop
	partsPerCore  = 4       // so that a core that is slow or late can do fewer
)

// threadsFor returns how many cores work of the given cost is worth.
func threadsFor(ctx context.Context, cost int) int {
	if cost < 2*leastPartCost {
		return 1
	}
	return min(cost/leastPartCost, cores.Threads(ctx))
}

// partsFor returns how many parts suit work of the given cost: as many for each core.
func partsFor(ctx context.Context, cost int) int {
	threads := threadsFor(ctx, cost)
	if threads == 1 {
		return 1
	}
	return threads * min(cost/leastPartCost/threads, partsPerCore)
}

// inParts splits count items into runs that depend on nothing else, and gives each a workspace.
func inParts(ctx context.Context, dtype tensor.DType, count, cost int, work func(w *workspace, part, start, stop int)) error {
	return inSoManyParts(ctx, dtype, count, cost, min(count, partsFor(ctx, cost)), work)
}

// inSoManyParts is inParts for work whose result depends on the parts. If they are too few for the cores, as for a
// batch of one, each cuts its products further.
func inSoManyParts(ctx context.Context, dtype tensor.DType, count, cost, parts int, work func(w *workspace, part, start, stop int)) error {
	wanted := partsFor(ctx, cost)
	run := func(part int) {
		w := takeWorkspace(dtype)
		defer w.release()
		w.ways = wanted / parts
		work(w, part, count*part/parts, count*(part+1)/parts)
	}
	if wanted > 1 {
		cores.Share(ctx, parts, run)
		return ctx.Err()
	}
	for part := range parts {
		run(part)
	}
	return ctx.Err()
}
