package cpu

import "github.com/lockstep/lockstep/tensor"

// A frame is a program bound to one arena. The arena's block keeps it, so that a steady call finds it ready.
// Between calls it points only into the arena, so an idle block keeps no graph or constant alive.
type frame struct {
	invocation
	madeFor programKey
	arrays  [][]byte         // by storage
	tensors []*tensor.Tensor // by slot
	runners []runner
}

func frameIn(b *block, p *program) *frame {
	if b.frame != nil && b.frame.madeFor == p.key {
		return b.frame
	}
	b.frame = &frame{
		madeFor: p.key,
		arrays:  make([][]byte, len(p.storages)),
		tensors: make([]*tensor.Tensor, len(p.storageOf)),
		runners: make([]runner, p.members),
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
			f.arrays[i] = f.contentsOf(s.home).tensor.Bytes()
		case s.input() || s.output:
			f.arrays[i] = f.contentsOf(i).tensor.Bytes()
		default:
			f.arrays[i] = s.constant.Bytes()
		}
	}
	for _, v := range f.arguments {
		i, t := f.storageOf[v], f.types[v]
		switch s := &f.storages[i]; {
		case f.tensors[v] != nil:
		case f.contentsOf(i).tensor != nil && t.Fits(f.types[s.slot]):
			f.tensors[v] = f.contentsOf(i).tensor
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
	for i := range f.runners {
		f.runners[i].reset()
	}
	f.invocation = invocation{}
}
