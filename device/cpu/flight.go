package cpu

import (
	"context"
	"runtime"
	"sync"

	"github.com/lockstep/lockstep/internal/compile"
)

// flights are the all-reduces that a call has started in the background. Only the stages that are for everyone change it.
type flights struct {
	ctx    context.Context // nil until the first starts
	cancel context.CancelCauseFunc
	queue  []*flight // that have not been awaited, oldest first
}

type flight struct {
	done chan struct{} // closed once err is set, and the operands are no longer in use
	err  error
}

// start has the members make their calls once the flight before is over. A failure cancels the step.
func (f *frame) start(ctx context.Context, in *compile.Instruction) {
	all := &f.flights
	if all.ctx == nil {
		all.ctx, all.cancel = context.WithCancelCause(ctx)
	}
	var previous *flight
	if len(all.queue) > 0 {
		previous = all.queue[len(all.queue)-1]
	}
	own, ctx := &flight{done: make(chan struct{})}, all.ctx
	all.queue = append(all.queue, own)
	go func() {
		defer close(own.done)
		if previous != nil {
			<-previous.done
			own.err = previous.err
		}
		if own.err == nil {
			own.err = f.runMembers(ctx, in.Background)
		}
	}()
}

func (f *frame) runMembers(ctx context.Context, each []*compile.Instruction) error {
	runners := make([]runner, len(each))
	var all sync.WaitGroup
	for member, in := range each {
		all.Go(func() {
			f.waiting(ctx, &runners[member], member, in, func() error {
				site := *f.calls[member].Site
				site.Line = f.graph.Nodes()[in.Nodes[0]].Line
				return f.blame(member, in, f.execute(ctx, &runners[member], &site, in))
			})
		})
	}
	all.Wait()
	return failure(ctx, runners)
}

// await returns the error of the oldest flight, once that is over.
func (all *flights) await() error {
	oldest := all.queue[0]
	<-oldest.done
	all.queue = all.queue[1:]
	return oldest.err
}

// yield lets a flight have the core for a moment, since kernels may keep all of them busy.
func (all *flights) yield() {
	if len(all.queue) > 0 {
		runtime.Gosched()
	}
}

// abandon ends the flights that a failed call has left, which would otherwise outlive their memory.
func (all *flights) abandon(cause error) {
	if all.ctx != nil {
		all.cancel(cause)
	}
	for len(all.queue) > 0 {
		_ = all.await() // the cause says more
	}
	*all = flights{}
}
