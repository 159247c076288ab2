package cpu

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/cores"
)

// A pending is an update with its operands, waiting until one of its results is needed. It writes over an operand only
// if it holds the last reference, so whoever can still see the old value keeps it: a snapshot, a handle, a view or an
// export. If the step fails, its results are freed and it never runs.
type pending struct {
	*compile.Update
	pool     *pool
	threads  int
	promises []promise    // by output
	unfreed  atomic.Int32 // promises that buffers still hold
	done     atomic.Bool  // the promises have their blocks

	mu     sync.Mutex // guards the rest, and is held while it runs
	arrays [][]byte   // of the update
	inputs []*block   // one reference to each; nil for a constant
	spares []*block   // by output: set aside for one that was not expected to find a donor
}

// A promise is a result of a pending update.
type promise struct {
	pending    *pending
	typ        customdevice.Type
	references atomic.Int32 // by buffers, and by the call that is making them
	block      *block       // one reference, from when the update is done
}

// newPending takes a reference to the block of each input. The caller has one to each promise.
func newPending(u *compile.Update, in *pool, threads int, inputs []contents, outputs []customdevice.Type) *pending {
	p := &pending{Update: u, pool: in, threads: threads, promises: make([]promise, len(outputs)), spares: make([]*block, len(outputs))}
	for _, c := range inputs {
		if c.block != nil {
			c.block.references.Add(1)
		}
		p.inputs, p.arrays = append(p.inputs, c.block), append(p.arrays, c.tensor.Bytes())
	}
	for output, t := range outputs {
		r := &p.promises[output]
		r.pending, r.typ = p, t
		r.references.Store(1)
	}
	p.unfreed.Store(int32(len(outputs)))
	return p
}

// fulfil returns the block that holds the result, and runs the update if nobody has. A caller that comes meanwhile waits.
func (r *promise) fulfil(ctx context.Context) (*block, error) {
	if !r.pending.done.Load() {
		if err := r.pending.run(ctx); err != nil {
			return nil, err
		}
	}
	return r.block, nil
}

func (r *promise) release() {
	if r.references.Add(-1) > 0 {
		return
	}
	p := r.pending
	p.mu.Lock()
	defer p.mu.Unlock()
	r.block.release()
	r.block = nil
	if p.unfreed.Add(-1) == 0 {
		p.releaseOperands()
	}
}

// assign returns for each output the input that it overwrites, or -1.
func (p *pending) assign(isFree func(input int) bool) []int {
	chosen := make([]int, 0, len(p.Outputs))
	for _, donors := range p.Donors {
		best := slices.IndexFunc(donors, func(input int) bool {
			return p.inputs[input].isWritable(p.pool) && isFree(input) && !slices.Contains(chosen, input)
		})
		if best >= 0 {
			best = donors[best]
		}
		chosen = append(chosen, best)
	}
	return chosen
}

// setAside allocates a block for each output that has neither a donor nor a block yet.
func (p *pending) setAside(donors []int) (err error) {
	for output, donor := range donors {
		if donor < 0 && p.spares[output] == nil {
			p.spares[output], err = p.pool.take(p.promises[output].typ)
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// run fails only for lack of memory, before it has written anything, and can then be tried again.
func (p *pending) run(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.done.Load() {
		return nil
	}
	donors := p.assign(func(input int) bool { return p.inputs[input].references.Load() == 1 })
	if err := p.setAside(donors); err != nil {
		return err
	}
	results := make([]*block, len(donors))
	for output, donor := range donors {
		from := &p.spares[output]
		if donor >= 0 {
			from = &p.inputs[donor]
		}
		results[output], *from = *from, nil
		results[output].forgetPacked()
		results[output].retype(p.promises[output].typ)
		p.arrays = append(p.arrays, results[output].tensor.Bytes())
	}
	// Half an update would be neither the old value nor the new one, so it cannot be cancelled.
	ctx = context.WithoutCancel(ctx)
	if p.threads > 0 {
		ctx = cores.WithLimit(ctx, p.threads)
	}
	_ = p.Run(ctx, p.arrays) // which fails only if its context ends
	for output, b := range results {
		p.promises[output].block = b
		if p.promises[output].references.Load() == 0 {
			p.promises[output].block = nil
			b.release()
		}
	}
	p.releaseOperands()
	p.done.Store(true)
	return nil
}

// releaseOperands needs the mutex.
func (p *pending) releaseOperands() {
	releaseAll(p.inputs)
	releaseAll(p.spares)
	p.arrays, p.inputs, p.spares = nil, nil, nil
}
