package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A frame is a program bound to one arena. The arena's block keeps it, so that a steady call finds it ready.
// Between calls it points only into the arena, so an idle block keeps no graph or constant alive.
type frame struct {
	*program
	graph   *customdevice.Graph
	madeFor graphKey
	arrays  [][]byte         // by storage
	tensors []*tensor.Tensor // by value
	buffers []*buffer        // by storage, for the inputs and outputs
	scratch []*tensor.Tensor
}

func (d *Device) call(ctx context.Context, site *customdevice.Site, op *customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	g := op.Graph()
	if g == nil || len(operands) != len(g.Inputs()) || len(op.Results) != len(g.Outputs()) {
		return nil, customdevice.ErrDeclined
	}
	p := programOf(g)
	if p == nil {
		return nil, customdevice.ErrDeclined
	}
	// The outputs outlive the arena. If they came after a short one, they would lie where the next long one must.
	results := make([]customdevice.Buffer, 0, len(op.Results))
	outputs, err := d.allocateOutputs(results, g, p)
	if err != nil {
		return nil, err
	}
	arena, err := d.allocate(customdevice.NewType(tensor.Uint8, tensor.Shape{p.arena}))
	if err != nil {
		d.freeAll(outputs)
		return nil, err
	}
	defer d.Free(arena)
	f := frameIn(arena.block, p)
	f.program, f.graph = p, g
	for i, s := range p.outputs {
		f.buffers[s] = outputs[i].(*buffer)
	}
	defer f.unbind(d)
	if err := f.bind(d, operands); err != nil {
		return nil, err
	}
	if err := f.run(ctx, d, *site); err != nil {
		return nil, err
	}
	for i, v := range g.Outputs() {
		shared, err := d.share(f.buffers[p.storageOf[v]], op.Results[i])
		results = append(results, shared...)
		if err != nil {
			d.freeAll(results)
			return nil, err
		}
	}
	return results, nil
}

// allocateOutputs appends a buffer for each of the program's outputs to an empty slice.
func (d *Device) allocateOutputs(buffers []customdevice.Buffer, g *customdevice.Graph, p *program) ([]customdevice.Buffer, error) {
	for _, s := range p.outputs {
		b, err := d.allocate(g.Type(p.storages[s].value))
		if err != nil {
			d.freeAll(buffers)
			return nil, err
		}
		buffers = append(buffers, b)
	}
	return buffers, nil
}

func (d *Device) freeAll(buffers []customdevice.Buffer) {
	for _, b := range buffers {
		d.Free(b)
	}
}

func frameIn(b *block, p *program) *frame {
	if b.frame != nil && b.frame.madeFor == p.key {
		return b.frame
	}
	b.frame = &frame{
		madeFor: p.key,
		arrays:  make([][]byte, len(p.storages)),
		tensors: make([]*tensor.Tensor, len(p.storageOf)),
		buffers: make([]*buffer, len(p.storages)),
	}
	for i, s := range p.storages {
		if s.offset >= 0 {
			b.frame.arrays[i] = b.memory[s.offset:][:s.size]
		}
	}
	return b.frame
}

// bind takes the operands, and makes the tensors that the frame lacks.
func (f *frame) bind(d *Device, operands []customdevice.Buffer) (err error) {
	for i := range f.storages {
		switch s := &f.storages[i]; {
		case s.input:
			own, err := d.own(operands[i])
			if err != nil {
				return err
			}
			if want := f.graph.Type(s.value); !own.typ.Fits(want) {
				return invalid.Argument("operand %d is %v, and the graph takes %v", i, own.typ, want)
			}
			f.buffers[i], f.arrays[i] = own, own.tensor.Bytes()
		case s.output:
			f.arrays[i] = f.buffers[i].tensor.Bytes()
			copy(f.arrays[i], s.constant.Bytes())
		case s.constant != nil:
			f.arrays[i] = s.constant.Bytes()
		}
	}
	for i := range f.storages {
		if home := f.storages[i].home; home >= 0 {
			f.buffers[i], f.arrays[i] = f.buffers[home], f.arrays[home]
		}
	}
	for _, v := range f.arguments {
		t, b := f.graph.Type(v), f.buffers[f.storageOf[v]]
		switch s := &f.storages[f.storageOf[v]]; {
		case b != nil && b.typ.Fits(t):
			f.tensors[v] = b.tensor
		case s.constant != nil && s.value == v:
			f.tensors[v] = s.constant
		case f.tensors[v] == nil:
			if f.tensors[v], err = tensor.WrapBytes(t.DType, t.Shape(), f.arrays[f.storageOf[v]]); err != nil {
				return err
			}
		}
	}
	return nil
}

// unbind forgets all but the arena.
func (f *frame) unbind(d *Device) {
	for _, v := range f.arguments {
		if i := f.storageOf[v]; f.buffers[i] != nil || f.storages[i].constant != nil {
			f.tensors[v] = nil
		}
	}
	for i, b := range f.buffers {
		s := &f.storages[i]
		if b != nil || s.constant != nil {
			f.buffers[i], f.arrays[i] = nil, nil
		}
		if b != nil && s.output && !s.input {
			d.Free(b)
		}
	}
	clear(f.scratch[:cap(f.scratch)])
	f.program, f.graph = nil, nil
}

func (f *frame) run(ctx context.Context, d *Device, site customdevice.Site) error {
	ran := func(nodes []int) {
		if site.Timer != nil {
			site.Timer.Ran(f.graph, nodes...)
		}
	}
	ran(f.idle)
	for _, in := range f.instructions {
		if err := ctx.Err(); err != nil {
			return err
		}
		node := &f.graph.Nodes()[in.nodes[0]]
		site.Line = node.Line
		if err := f.execute(ctx, &site, in); err != nil {
			ran(in.nodes[:1])
			return &customdevice.CallError{Call: node.Op.Name, Device: d.name, Replica: site.Replica, Replicas: site.Replicas, Line: node.Line, Err: err}
		}
		ran(in.nodes)
	}
	return nil
}

func (f *frame) execute(ctx context.Context, site *customdevice.Site, in *instruction) (err error) {
	defer guard.Recover(&err)
	if in.chain != nil {
		return in.chain.Run(ctx, f.arrays)
	}
	f.scratch = f.scratch[:0]
	for _, v := range in.in {
		f.scratch = append(f.scratch, f.tensors[v])
	}
	for _, v := range in.out {
		f.scratch = append(f.scratch, f.tensors[v])
	}
	count := len(in.in)
	return in.kernel(ctx, *site, in.attrs, f.scratch[:count:count], f.scratch[count:])
}
