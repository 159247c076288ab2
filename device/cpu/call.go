package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
)

// An invocation is one call of a program.
type invocation struct {
	*compile.Program
	union    *union
	graph    *customdevice.Graph
	calls    []driver.Call    // by member
	contents []contents       // by port; it holds a reference to each output
	promises map[int]*promise // by storage; it holds a reference to each
}

// call runs a graph, and returns each member's results.
func (u *union) call(ctx context.Context, op *customdevice.Op, calls []driver.Call, complete bool) ([][]customdevice.Buffer, error) {
	g := op.Graph()
	if g == nil || len(calls[0].Operands) != len(g.Inputs()) || len(op.Results) != len(g.Outputs()) {
		return nil, customdevice.ErrDeclined
	}
	site := driver.KernelSite(calls[0].Site)
	p := compile.For(g, compile.Target{Members: u.replicas, Complete: complete, Alone: site.Alone(), Networked: site.Networked()})
	if p == nil {
		return nil, customdevice.ErrDeclined
	}
	ctx, err := u.begin(ctx)
	if err != nil {
		return nil, err
	}
	v := invocation{Program: p, union: u, graph: g, calls: calls, contents: make([]contents, len(p.Ports))}
	defer v.release()
	// The operands come first, since the updates that make them free their gradients. The outputs outlive the arena: if they
	// came after a short one, they would lie where the next long one must.
	if err := v.openOperands(ctx); err != nil {
		return nil, err
	}
	if err := v.allocateOutputs(); err != nil {
		return nil, err
	}
	if err := v.compute(ctx); err != nil {
		return nil, err
	}
	if err := v.promiseUpdates(ctx); err != nil {
		return nil, err
	}
	return v.handOut(ctx)
}

// contentsOf returns those of an input or output, and none for any other storage.
func (v *invocation) contentsOf(storage int) contents {
	if port := v.Storages[storage].Port; port >= 0 {
		return v.contents[port]
	}
	return contents{}
}

func (v *invocation) openOperands(ctx context.Context) (err error) {
	for port, i := range v.Ports {
		s := &v.Storages[i]
		if !s.Input() {
			break // they come first
		}
		member := max(s.Member, 0)
		operand := v.calls[member].Operands[s.Operand]
		v.contents[port], err = v.union.members[member].open(ctx, operand)
		if err != nil {
			return err
		}
		if want := v.Types[s.Slot]; !operand.Type().Fits(want) {
			return invalid.Argument("operand %d is %v, and the graph takes %v", s.Operand, operand.Type(), want)
		}
	}
	return nil
}

func (v *invocation) allocateOutputs() error {
	for port, i := range v.Ports {
		s := &v.Storages[i]
		if s.Input() {
			continue
		}
		b, err := v.poolOf(s.Member).take(v.Types[s.Slot])
		if err != nil {
			return dueTo(s.Member, err)
		}
		v.contents[port] = contents{b, b.tensor}
		copy(b.tensor.Bytes(), s.Constant.Bytes())
	}
	return nil
}

// poolOf returns that of a member's values, or of everyone's.
func (v *invocation) poolOf(member int) *pool {
	if member == compile.Everyone {
		return v.union.pool
	}
	return &v.union.members[member].pool
}

func dueTo(member int, err error) error {
	if member == compile.Everyone {
		return err
	}
	return &driver.MemberError{Member: member, Err: err}
}

func (v *invocation) release() {
	for port, c := range v.contents {
		if !v.Storages[v.Ports[port]].Input() {
			c.block.release()
		}
	}
	for _, r := range v.promises {
		r.release()
	}
}

// compute runs the stages in an arena.
func (v *invocation) compute(ctx context.Context) error {
	arena, err := v.union.pool.get(v.Arena, v.Regions)
	if err != nil {
		return err
	}
	defer arena.release()
	f := frameIn(arena, v.Program)
	f.invocation = *v
	defer f.unbind()
	if err := f.bind(); err != nil {
		return err
	}
	return f.run(ctx)
}

func (v *invocation) handOut(ctx context.Context) ([][]customdevice.Buffer, error) {
	all := make([][]customdevice.Buffer, len(v.Results))
	for member, slots := range v.Results {
		all[member] = make([]customdevice.Buffer, 0, len(slots))
		for _, result := range slots {
			b, err := v.result(ctx, member, result)
			if err != nil {
				for member, made := range all {
					v.union.members[member].freeAll(made)
				}
				return nil, err
			}
			all[member] = append(all[member], b)
		}
	}
	return all, nil
}

func (v *invocation) result(ctx context.Context, member int, result compile.Slot) (_ *buffer, err error) {
	d, i, t := v.union.members[member], v.StorageOf[result], v.Types[result]
	s, c := &v.Storages[i], v.contentsOf(i)
	switch {
	case s.Deferred:
		return d.referToPromise(v.promises[i], t), nil
	case s.Input(): // the member may have a copy of its own
		c, err = d.open(ctx, v.calls[member].Operands[s.Operand])
	}
	if err == nil {
		c, err = c.as(t, v.Types[s.Slot])
	}
	if err != nil {
		return nil, err
	}
	return d.refer(c, t), nil
}
