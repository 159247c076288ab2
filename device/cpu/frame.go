package cpu

import (
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/tensor"
)

// A frame is a program bound to one arena. The arena's block keeps it, so that a steady call finds it ready.
// Between calls it points only into the arena, so an idle block keeps no graph or constant alive.
type frame struct {
	invocation
	madeFor compile.Key
	arrays  [][]byte         // by storage
	tensors []*tensor.Tensor // by slot
	runners []runner
	flights flights
}

func frameIn(b *block, p *compile.Program) *frame {
	if b.frame != nil && b.frame.madeFor == p.Key {
		return b.frame
	}
	b.frame = &frame{
		madeFor: p.Key,
		arrays:  make([][]byte, len(p.Storages)),
		tensors: make([]*tensor.Tensor, len(p.StorageOf)),
		runners: make([]runner, p.Members),
	}
	for i, s := range p.Storages {
		if s.Offset >= 0 {
			b.frame.arrays[i] = b.memory[s.Offset:][:s.Size]
		}
	}
	return b.frame
}

// bind makes the arrays and tensors that the frame lacks.
func (f *frame) bind() (err error) {
	for i := range f.Storages {
		switch s := &f.Storages[i]; {
		case s.Offset >= 0:
		case s.Home >= 0:
			f.arrays[i] = f.contentsOf(s.Home).tensor.Bytes()
		case s.Input() || s.Output:
			f.arrays[i] = f.contentsOf(i).tensor.Bytes()
		default:
			f.arrays[i] = s.Constant.Bytes()
		}
	}
	for _, v := range f.Arguments {
		i, t := f.StorageOf[v], f.Types[v]
		switch s := &f.Storages[i]; {
		case f.tensors[v] != nil:
		case f.contentsOf(i).tensor != nil && t.Fits(f.Types[s.Slot]):
			f.tensors[v] = f.contentsOf(i).tensor
		case s.Constant != nil && s.Slot == v:
			f.tensors[v] = s.Constant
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
	for _, v := range f.Arguments {
		if f.Under(v).Offset < 0 {
			f.tensors[v] = nil
		}
	}
	for i := range f.Storages {
		if f.Storages[i].Offset < 0 {
			f.arrays[i] = nil
		}
	}
	for i := range f.runners {
		f.runners[i].reset()
	}
	f.invocation = invocation{}
}
