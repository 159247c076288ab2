package cpu

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A frame is a program bound to one arena. The arena's block keeps it, so that a steady call finds it ready.
// Between calls it points only into the arena, so an idle block keeps no graph or constant alive.
type frame struct {
	invocation
	madeFor programKey
	arrays  [][]byte         // by storage
	tensors []*tensor.Tensor // by slot
	lanes   []lane
}

// An invocation is what a frame has only during a call.
type invocation struct {
	*program
	union    *union
	graph    *customdevice.Graph
	calls    []driver.Call    // by member
	external []contents       // by storage, for the inputs and outputs; it holds a reference to each output
	promises map[int]*promise // by storage; it holds a reference to each
}

// call runs a graph, and returns each member's results.
func (u *union) call(ctx context.Context, op *customdevice.Op, calls []driver.Call, complete bool) ([][]customdevice.Buffer, error) {
	g := op.Graph()
	if g == nil || len(calls[0].Operands) != len(g.Inputs()) || len(op.Results) != len(g.Outputs()) {
		return nil, customdevice.ErrDeclined
	}
	p := u.programOf(g, complete)
	if p == nil {
		return nil, customdevice.ErrDeclined
	}
	ctx, err := u.begin(ctx)
	if err != nil {
		return nil, err
	}
	v := invocation{program: p, union: u, graph: g, calls: calls, external: make([]contents, len(p.storages))}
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
	if err := v.deferUpdates(ctx); err != nil {
		return nil, err
	}
	return v.handOut(ctx)
}

func (v *invocation) openOperands(ctx context.Context) (err error) {
	for i := range v.storages {
		s := &v.storages[i]
		if !s.input() {
			break // they come first
		}
		member := max(s.member, 0)
		operand := v.calls[member].Operands[s.operand]
		v.external[i], err = v.union.members[member].open(ctx, operand)
		if err != nil {
			return err
		}
		if want := v.types[s.slot]; !operand.Type().Fits(want) {
			return invalid.Argument("operand %d is %v, and the graph takes %v", s.operand, operand.Type(), want)
		}
	}
	return nil
}

func (v *invocation) allocateOutputs() error {
	for i := range v.storages {
		s := &v.storages[i]
		if !s.output || s.input() {
			continue
		}
		pool := v.union.pool
		if s.member != everyone {
			pool = &v.union.members[s.member].pool
		}
		b, err := pool.take(v.types[s.slot])
		if err != nil {
			return err
		}
		v.external[i] = contents{b, b.tensor}
		copy(b.tensor.Bytes(), s.constant.Bytes())
	}
	return nil
}

func (v *invocation) release() {
	for i, c := range v.external {
		if !v.storages[i].input() {
			c.block.release()
		}
	}
	for _, r := range v.promises {
		r.release()
	}
}

// compute runs the stages in an arena.
func (v *invocation) compute(ctx context.Context) error {
	arena, err := v.union.pool.get(v.arena)
	if err != nil {
		return err
	}
	defer arena.release()
	f := frameIn(arena, v.program)
	f.invocation = *v
	defer f.unbind()
	if err := f.bind(); err != nil {
		return err
	}
	return f.run(ctx)
}

func frameIn(b *block, p *program) *frame {
	if b.frame != nil && b.frame.madeFor == p.key {
		return b.frame
	}
	b.frame = &frame{
		madeFor: p.key,
		arrays:  make([][]byte, len(p.storages)),
		tensors: make([]*tensor.Tensor, len(p.storageOf)),
		lanes:   make([]lane, p.members),
	}
	for i, s := range p.storages {
		if s.offset >= 0 {
			b.frame.arrays[i] = b.memory[s.offset:][:s.size]
		}
	}
	return b.frame
}

// bind makes the arrays and tensors that the frame lacks.
func (f *frame) bind() (err error) {
	for i := range f.storages {
		switch s := &f.storages[i]; {
		case s.offset >= 0:
		case s.home >= 0:
			f.arrays[i] = f.external[s.home].tensor.Bytes()
		case s.input() || s.output:
			f.arrays[i] = f.external[i].tensor.Bytes()
		default:
			f.arrays[i] = s.constant.Bytes()
		}
	}
	for _, v := range f.arguments {
		i, t := f.storageOf[v], f.types[v]
		switch s := &f.storages[i]; {
		case f.tensors[v] != nil:
		case f.external[i].tensor != nil && t.Fits(f.types[s.slot]):
			f.tensors[v] = f.external[i].tensor
		case s.constant != nil && s.slot == v:
			f.tensors[v] = s.constant
		default:
			f.tensors[v], err = tensor.WrapBytes(t.DType, t.Shape(), f.arrays[i])
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// unbind forgets all but the arena.
func (f *frame) unbind() {
	for _, v := range f.arguments {
		if f.under(v).offset < 0 {
			f.tensors[v] = nil
		}
	}
	for i := range f.storages {
		if f.storages[i].offset < 0 {
			f.arrays[i] = nil
		}
	}
	for i := range f.lanes {
		f.lanes[i].reset()
	}
	f.invocation = invocation{}
}

// deferUpdates makes the promises. If it is plain by now that an update will need memory, it takes that: so a step that is
// short of it fails, and not the step after.
func (v *invocation) deferUpdates(ctx context.Context) error {
	if len(v.updates) == 0 {
		return nil
	}
	v.promises = map[int]*promise{}
	var all []*pending
	for _, u := range v.updates {
		all = append(all, v.newPending(u))
	}
	for _, p := range all {
		if err := p.setAside(p.assign(func(input int) bool { return v.willBeFree(p.update.inputs[input]) })); err != nil {
			return err
		}
		if timer := v.calls[0].Site.Timer; timer != nil { // which is to see all the work
			if err := p.run(ctx); err != nil {
				return err
			}
			timer.Ran(v.graph, p.nodes...)
		}
	}
	return nil
}

func (v *invocation) newPending(u *update) *pending {
	p := &pending{update: u, pool: v.union.pool, threads: v.union.threads}
	p.promises, p.spares = make([]promise, len(u.outputs)), make([]*block, len(u.outputs))
	for _, i := range u.inputs {
		c := v.external[i]
		if c.block == nil {
			c.tensor = v.storages[i].constant
		} else {
			c.block.references.Add(1)
		}
		p.inputs, p.arrays = append(p.inputs, c.block), append(p.arrays, c.tensor.Bytes())
	}
	for output, i := range u.outputs {
		r := &p.promises[output]
		r.pending, r.typ = p, v.types[v.storages[i].slot]
		r.references.Store(1)
		v.promises[i] = r
	}
	p.unfreed.Store(int32(len(u.outputs)))
	return p
}

// willBeFree reports whether one update will hold the only reference to a storage's block, once the call's own and those of
// its operands are gone.
func (v *invocation) willBeFree(storage int) bool {
	s, b := &v.storages[storage], v.external[storage].block
	if !s.input() {
		return b.references.Load() == 2 && !v.isResult(storage)
	}
	others := b.references.Load() - 1
	var promises []*promise
	for _, call := range v.calls {
		switch operand := call.Operands[s.operand].(*buffer); {
		case operand.block == b:
			others--
		case operand.promise != nil && operand.promise.block == b:
			promises = append(promises, operand.promise)
		}
	}
	if len(promises) > 0 && int(promises[0].references.Load()) == len(promises) {
		others--
	}
	return others == 0 && !s.output
}

func (v *invocation) isResult(storage int) bool {
	return slices.ContainsFunc(v.results[0], func(result slot) bool { return v.storageOf[result] == storage })
}

func (v *invocation) handOut(ctx context.Context) ([][]customdevice.Buffer, error) {
	all := make([][]customdevice.Buffer, len(v.results))
	for member, slots := range v.results {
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

func (v *invocation) result(ctx context.Context, member int, result slot) (_ *buffer, err error) {
	d, i, t := v.union.members[member], v.storageOf[result], v.types[result]
	s, c := &v.storages[i], v.external[i]
	switch {
	case s.deferred:
		return d.referToPromise(v.promises[i], t), nil
	case s.input(): // the member may have a copy of its own
		c, err = d.open(ctx, v.calls[member].Operands[s.operand])
	}
	if err == nil {
		c, err = c.as(t, v.types[s.slot])
	}
	if err != nil {
		return nil, err
	}
	return d.refer(c, t), nil
}
