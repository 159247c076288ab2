package cpu

import (
	"context"

	"github.com/lockstep/lockstep/internal/compile"
)

// promiseUpdates makes the promises. If it is plain by now that an update will need memory, it takes that: so a step that is
// short of it fails, and not the step after.
func (v *invocation) promiseUpdates(ctx context.Context) error {
	if len(v.Updates) == 0 {
		return nil
	}
	v.promises = map[int]*promise{}
	var all []*pending
	for _, u := range v.Updates {
		all = append(all, v.newPending(u))
	}
	for _, p := range all {
		if err := p.setAside(p.assign(func(input int) bool { return v.willBeFree(p.Inputs[input]) })); err != nil {
			return err
		}
		if timer := v.calls[0].Site.Timer; timer != nil { // which is to see all the work
			if err := p.run(ctx); err != nil {
				return err
			}
			timer.Ran(v.graph, p.Nodes...)
		}
	}
	return nil
}

func (v *invocation) newPending(u *compile.Update) *pending {
	p := &pending{Update: u, pool: v.union.pool, threads: v.union.threads}
	p.promises, p.spares = make([]promise, len(u.Outputs)), make([]*block, len(u.Outputs))
	for _, i := range u.Inputs {
		c := v.contentsOf(i)
		if c.block == nil {
			c.tensor = v.Storages[i].Constant
		} else {
			c.block.references.Add(1)
		}
		p.inputs, p.arrays = append(p.inputs, c.block), append(p.arrays, c.tensor.Bytes())
	}
	for output, i := range u.Outputs {
		r := &p.promises[output]
		r.pending, r.typ = p, v.Types[v.Storages[i].Slot]
		r.references.Store(1)
		v.promises[i] = r
	}
	p.unfreed.Store(int32(len(u.Outputs)))
	return p
}

// willBeFree reports whether one update will hold the only reference to a storage's block, once the call has returned and
// its step has committed. Of the operands, only a variable that is assigned lets go then.
func (v *invocation) willBeFree(storage int) bool {
	s, b := &v.Storages[storage], v.contentsOf(storage).block
	if !s.Input() {
		return b.references.Load() == 2 && !s.Returned
	}
	others := b.references.Load() - 1
	var promises []*promise
	for _, call := range v.calls {
		switch operand := call.Operands[s.Operand].(*buffer); {
		case operand.block == b:
			others--
		case operand.promise != nil && operand.promise.block == b:
			promises = append(promises, operand.promise)
		}
	}
	if len(promises) > 0 && int(promises[0].references.Load()) == len(promises) {
		others--
	}
	return others == 0 && s.Retires && !s.Returned
}
