package cpu

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/nodeclock"
	"github.com/lockstep/lockstep/tensor"
)

// keptPrograms bounds the compiled graphs of a device. They hold no memory of its pool.
const keptPrograms = 64

func newPrograms() *lru.Cache[*customdevice.Graph, *program] {
	programs, _ := lru.New[*customdevice.Graph, *program](keptPrograms) // it fails only for a bad size
	return programs
}

// A frame is a program bound to one arena. The arena's block keeps it, so that a steady call finds it ready.
type frame struct {
	*program
	arrays  [][]byte         // by storage
	tensors []*tensor.Tensor // by value
	buffers []*buffer        // by storage, for the inputs and outputs
	scratch []*tensor.Tensor
}

func (d *Device) call(ctx context.Context, site *customdevice.Site, op *customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	g := op.Graph()
	if g == nil || len(operands) != len(g.Inputs()) || len(op.Results) != len(g.Outputs()) || d.programs == nil {
		return nil, customdevice.ErrDeclined
	}
	p, compiled := d.programs.Get(g)
	if !compiled {
		p = compile(g)
		d.programs.Add(g, p)
	}
	if p == nil {
		return nil, customdevice.ErrDeclined
	}
	arena, err := d.allocate(customdevice.NewType(tensor.Uint8, tensor.Shape{p.arena}))
	if err != nil {
		return nil, err
	}
	defer d.Free(arena)
	f := frameIn(arena.block, p)
	defer f.unbind(d)
	if err := f.bind(d, operands); err != nil {
		return nil, err
	}
	if err := f.run(ctx, d, *site); err != nil {
		return nil, err
	}
	results := make([]customdevice.Buffer, 0, len(op.Results))
	for i, v := range g.Outputs() {
		shared, err := d.share(f.buffers[p.storageOf[v]], op.Results[i])
		if results = append(results, shared...); err != nil {
			for _, b := range results {
				d.Free(b)
			}
			return nil, err
		}
	}
	return results, nil
}

func frameIn(b *block, p *program) *frame {
	if b.frame != nil && b.frame.program == p {
		return b.frame
	}
	b.frame = &frame{p, make([][]byte, len(p.storages)), make([]*tensor.Tensor, len(p.storageOf)), make([]*buffer, len(p.storages)), nil}
	for i, s := range p.storages {
		if s.constant != nil {
			b.frame.arrays[i] = s.constant.Bytes()
		} else if s.offset >= 0 {
			b.frame.arrays[i] = b.memory[s.offset:][:s.size]
		}
	}
	return b.frame
}

// bind takes the operands, allocates the results, and makes the tensors that the frame lacks.
func (f *frame) bind(d *Device, operands []customdevice.Buffer) (err error) {
	for i := range f.storages {
		switch s := &f.storages[i]; {
		case s.input:
			own, ok := operands[i].(*buffer)
			if !ok || !d.holds(own) {
				return d.whyNotHeld(operands[i])
			}
			if want := f.graph.Type(s.value); !own.typ.Fits(want) {
				return invalid.Argument("operand %d is %v, and the graph takes %v", i, own.typ, want)
			}
			f.buffers[i], f.arrays[i] = own, own.tensor.Bytes()
		case s.output:
			if f.buffers[i], err = d.allocate(f.graph.Type(s.value)); err != nil {
				return err
			}
			f.arrays[i] = f.buffers[i].tensor.Bytes()
			copy(f.arrays[i], s.constant.Bytes())
		}
	}
	for i := range f.storages {
		if home := f.storages[i].home; home >= 0 {
			f.buffers[i], f.arrays[i] = f.buffers[home], f.arrays[home]
		}
	}
	for _, v := range f.headed {
		t, b := f.graph.Type(v), f.buffers[f.storageOf[v]]
		if b != nil && b.typ.Fits(t) {
			f.tensors[v] = b.tensor
		} else if f.tensors[v] == nil {
			if f.tensors[v], err = tensor.WrapBytes(t.DType, t.Shape(), f.arrays[f.storageOf[v]]); err != nil {
				return err
			}
		}
	}
	return nil
}

// unbind forgets all memory but the arena and the constants.
func (f *frame) unbind(d *Device) {
	for _, v := range f.headed {
		if f.buffers[f.storageOf[v]] != nil {
			f.tensors[v] = nil
		}
	}
	for i, b := range f.buffers {
		if b == nil {
			continue
		}
		if f.buffers[i], f.arrays[i] = nil, nil; f.storages[i].output && !f.storages[i].input {
			d.Free(b)
		}
	}
	clear(f.scratch[:cap(f.scratch)])
}

func (f *frame) run(ctx context.Context, d *Device, site customdevice.Site) error {
	clock := nodeclock.From(ctx, f.graph)
	clock.Ran(f.idle...)
	for _, in := range f.instructions {
		if err := ctx.Err(); err != nil {
			return err
		}
		node := &f.graph.Nodes()[in.nodes[0]]
		site.Line = node.Line
		if err := f.execute(ctx, &site, in); err != nil {
			clock.Ran(in.nodes[0])
			return &customdevice.CallError{Call: node.Op.Name, Device: d.name, Replica: site.Replica, Replicas: site.Replicas, Line: node.Line, Err: err}
		}
		clock.Ran(in.nodes...)
	}
	return nil
}

func (f *frame) execute(ctx context.Context, site *customdevice.Site, in *instruction) (err error) {
	defer guard.Recover(&err)
	if in.chain != nil {
		in.chain.Run(f.arrays)
		return nil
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
