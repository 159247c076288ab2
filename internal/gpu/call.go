package gpu

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
)

// An invocation is one call of a graph, for one replica or for a union. It queues all kernels, and waits only where one
// needs the result of an exchange.
type invocation struct {
	*compile.Program
	device *Device
	graph  *customdevice.Graph
	lanes  []*lane          // by member; the first also does what is for everyone
	places []place          // by storage
	held   []backend.Memory // a reference to each allocation that is not an operand

	pending []pending   // in the order in which they began
	latest  []*exchange // by member
}

type place struct {
	memory backend.Memory
	offset int
}

// A pending is an exchange whose results are not in their storages yet.
type pending struct {
	*exchange
	instruction *compile.Instruction
}

// call returns each member's results.
func (d *Device) call(ctx context.Context, op *customdevice.Op, target compile.Target, calls []driver.Call) ([][]customdevice.Buffer, error) {
	g := op.Graph()
	if g == nil || len(calls[0].Operands) != len(g.Inputs()) || len(op.Results) != len(g.Outputs()) {
		return nil, customdevice.ErrDeclined
	}
	target.GPU, target.Alone = true, driver.KernelSite(calls[0].Site).Alone()
	p := compile.For(g, target)
	if p == nil || int64(p.Arena) > d.memory.largest || slices.ContainsFunc(g.Nodes(), lacksKernel) {
		return nil, customdevice.ErrDeclined
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.calls.Done()
	v := &invocation{Program: p, device: d, graph: g, places: make([]place, len(p.Storages)), latest: make([]*exchange, len(calls))}
	for _, call := range calls {
		v.lanes = append(v.lanes, d.laneOf(call.Site, op.Name))
	}
	defer v.release()
	if err := v.bind(calls); err != nil {
		return nil, err
	}
	if err := v.run(ctx); err != nil {
		return nil, err
	}
	return v.handOut(), nil
}

func lacksKernel(n customdevice.Node) bool { return !runs(catalog.Of(n.Op.Name)) }

func (v *invocation) hold(memory backend.Memory, err error) (place, error) {
	v.held = append(v.held, memory)
	return place{memory: memory}, err
}

func (v *invocation) release() {
	for _, memory := range v.held {
		v.device.memory.release(memory)
	}
}

// bind gives every storage its place.
func (v *invocation) bind(calls []driver.Call) error {
	arena, err := v.hold(v.device.memory.take(v.Arena))
	for i := 0; err == nil && i < len(v.Storages); i++ {
		switch s := &v.Storages[i]; {
		case s.Input():
			v.places[i], err = v.operand(calls[max(s.Member, 0)].Operands[s.Operand], s)
		case s.Constant != nil: // buffers never change, so it can be a result as it is
			v.places[i], err = v.hold(v.lanes[0].literal(s.Constant))
		case s.Output:
			v.places[i], err = v.hold(v.device.memory.take(s.Size))
		case s.Offset >= 0:
			v.places[i] = place{arena.memory, s.Offset}
		}
	}
	for i, s := range v.Storages {
		if s.Home >= 0 {
			v.places[i] = v.places[s.Home]
		}
	}
	return err
}

func (v *invocation) operand(b customdevice.Buffer, s *compile.Storage) (place, error) {
	arrays, err := v.device.open(b)
	if err != nil {
		return place{}, err
	}
	if want := v.Types[s.Slot]; !b.Type().Fits(want) {
		return place{}, invalid.Argument("operand %d is %v, and the graph takes %v", s.Operand, b.Type(), want)
	}
	return place{memory: arrays[0].Memory}, nil
}

func (v *invocation) array(slot compile.Slot) kernels.Array {
	at, t := v.places[v.StorageOf[slot]], v.Types[slot]
	return kernels.Array{Memory: at.memory, Offset: at.offset, DType: t.DType, Shape: t.Shape()}
}

func (v *invocation) arrays(slots []compile.Slot) []kernels.Array {
	arrays := make([]kernels.Array, len(slots))
	for i, slot := range slots {
		arrays[i] = v.array(slot)
	}
	return arrays
}

// run leaves no exchange under way. One that fails cancels the rest, which might otherwise wait for it.
func (v *invocation) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		if step := v.lanes[0].site.Step; step != nil && len(v.pending) > 0 && ctx.Err() == nil {
			step.Fail(err) // before the others learn only that this replica has left
		}
		cancel()
		for _, p := range v.pending {
			_ = v.lanes[0].finishExchange(p.exchange, nil) // the call has failed already
		}
	}()
	for _, in := range v.Staged() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := v.await(in.Reads); err != nil {
			return err
		}
		l, node := v.lanes[max(in.Member, 0)], &v.graph.Nodes()[in.Nodes[0]]
		l.op, l.site.Line = node.Op.Name, node.Line
		if err := v.execute(ctx, l, in); err != nil {
			return blame(l.origin(), err)
		}
		if err := v.time(l, in); err != nil {
			return err
		}
	}
	return v.finish(len(v.pending))
}

// time waits for an instruction, if the call has a timer to tell.
func (v *invocation) time(l *lane, in *compile.Instruction) error {
	if l.site.Timer == nil {
		return nil
	}
	err := cmp.Or(v.finish(len(v.pending)), l.settle())
	l.site.Timer.Ran(v.graph, in.Nodes...)
	return err
}

func (v *invocation) execute(ctx context.Context, l *lane, in *compile.Instruction) error {
	if in.Record == nil || !in.Record.Collective || in.Sums != nil {
		return l.issue(func(k *kernels.Launcher) { v.launch(k, in) })
	}
	member := max(in.Member, 0)
	e, err := l.startExchange(ctx, v.latest[member], in.Record, ir.Attrs(in.Attrs), v.arrays(in.In), v.arrays(in.Out))
	if err == nil {
		v.latest[member], v.pending = e, append(v.pending, pending{e, in})
	}
	return err
}

func (v *invocation) launch(k *kernels.Launcher, in *compile.Instruction) {
	operands, results, attrs := v.arrays(in.In), v.arrays(in.Out), ir.Attrs(in.Attrs)
	epilogue := kernels.Epilogue{Relu: in.Relu}
	if in.Chain == nil && in.Record.Product != nil && len(operands) > 2 {
		epilogue.Bias = &operands[2]
	}
	switch {
	case in.Chain != nil:
		k.Chain(in.Chain, func(storage int) kernels.Array { return v.array(v.Storages[storage].Slot) })
	case in.Product != nil:
		factor := func(i int) kernels.Factor { return kernels.Factor{Array: operands[i], Layout: in.Product.Factors[i]} }
		k.MatMul(results[0], factor(0), factor(1), epilogue)
	case in.Record.Product != nil:
		k.Convolve(attrs, results[0], operands[0], operands[1], epilogue)
	case in.Copies != nil:
		for i, c := range in.Copies {
			k.Copy(results[0], c.To, operands[i], c.From)
		}
	case in.Sums != nil:
		combine(k, in.Record.Combines(attrs), results, operands)
	default:
		k.Op(in.Record, attrs, operands, results)
	}
}

// await finishes the exchanges up to the last that writes one of the storages.
func (v *invocation) await(storages []int) error {
	for i, p := range slices.Backward(v.pending) {
		if slices.ContainsFunc(p.instruction.Writes, func(s int) bool { return slices.Contains(storages, s) }) {
			return v.finish(i + 1)
		}
	}
	return nil
}

// finish is for so many of the pending exchanges. The memory plan keeps the place of each result until its first use, but one
// that nobody uses may have given way to another value by now.
func (v *invocation) finish(count int) error {
	for range count {
		p := v.pending[0]
		v.pending = v.pending[1:]
		results := v.arrays(p.instruction.Out)
		for i, slot := range p.instruction.Out {
			if s := v.Under(slot); s.Readers == 0 && !s.Output {
				results[i].Memory = 0
			}
		}
		if err := v.lanes[max(p.instruction.Member, 0)].finishExchange(p.exchange, results); err != nil {
			return err
		}
	}
	return nil
}

func (v *invocation) handOut() [][]customdevice.Buffer {
	all := make([][]customdevice.Buffer, len(v.Results))
	for member, slots := range v.Results {
		for _, slot := range slots {
			all[member] = append(all[member], v.device.refer(v.array(slot).Memory, v.Types[slot]))
		}
	}
	return all
}
