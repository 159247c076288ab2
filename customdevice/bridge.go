package customdevice

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/internal/bridge"
)

func init() { bridge.Devices = internals{} }

// internals is what the parallel and the remote device need beyond the contract.
type internals struct{}

// WholeGraph returns the graph of all replicas, and the first of them that g is for. Within a parallel device each
// component gets a part, which has only its own shapes.
func (internals) WholeGraph(g *Graph) (whole *Graph, first int) { return cmp.Or(g.whole, g), g.first }

// StartWait queues the lane's wait, so that one goroutine can wait for several devices at once. The queue's goroutine
// calls done with what Wait would return, and done reports whether it has woken the caller. The next call on the lane
// must be Wait, which then has little left to do.
func (internals) StartWait(ctx context.Context, a *Async, site Site, done func(error) (woke bool)) {
	q, err := a.lock(&site)
	if err != nil {
		done(err)
		return
	}
	defer q.mu.Unlock()
	t := q.tasks.Reserve()
	t.ctx, t.site, t.done = ctx, site, done
	q.tasks.Push()
}
