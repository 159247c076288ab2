package compile

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A use is an operand of an instruction.
type use struct {
	*Instruction
	operand int
}

// skipCopies drops each transpose and slice whose readers can all find its elements where they lie: products of matrices,
// and other copies.
func (p *Program) skipCopies() {
	uses := map[int][]use{}
	for _, in := range p.instructions {
		for i := range in.Reads {
			if in.takesLayout(i) {
				uses[in.Reads[i]] = append(uses[in.Reads[i]], use{in, i})
			}
		}
	}
	dropped := map[*Instruction]*Instruction{}
	for _, in := range p.instructions {
		if in.Record.Rearranges != nil && p.skipCopy(in, uses[in.Writes[0]]) {
			dropped[in] = nil
		}
	}
	p.replace(dropped)
	for _, in := range p.instructions {
		if in.layouts != nil && in.Record.Transposes == nil {
			in.Copies = p.copiesOf(in)
			in.Kernel = copyKernel(in.Copies)
		}
	}
}

// takesLayout reports whether an operand need not lie in order. Such an instruction reads all of its operands.
func (in *Instruction) takesLayout(operand int) bool {
	return in.Record.Rearranges != nil || in.Record.Joins != nil || in.Record.Transposes != nil && operand < 2
}

func (p *Program) skipCopy(in *Instruction, uses []use) bool {
	result := &p.Storages[in.Writes[0]]
	if result.Output || result.Size == 0 || len(uses) != result.Readers {
		return false
	}
	rearranged := in.Record.Rearranges(ir.Attrs(in.Attrs), p.layoutOf(in, 0))
	layouts := make([]kernel.Layout, len(uses))
	for i, u := range uses {
		var ok bool
		layouts[i], ok = rearranged.Reshape(p.Types[u.In[u.operand]].Shape())
		if !ok || u.Record.Transposes != nil && !layouts[i].HoldsMatrices() {
			return false
		}
	}
	for i, u := range uses {
		if u.layouts == nil {
			u.layouts = map[int]kernel.Layout{}
		}
		u.In[u.operand], u.Reads[u.operand], u.layouts[u.operand] = in.In[0], in.Reads[0], layouts[i]
	}
	p.Storages[in.Reads[0]].Readers += len(uses) - 1
	return true
}

// layoutOf returns how an operand lies in its slot.
func (p *Program) layoutOf(in *Instruction, operand int) kernel.Layout {
	if l, ok := in.layouts[operand]; ok {
		return l
	}
	return kernel.Dense(p.Types[in.In[operand]].Shape())
}

// A Copy takes the elements of an operand to their places in the result.
type Copy struct{ To, From kernel.Layout }

// copiesOf returns those of a transpose, slice or join.
func (p *Program) copiesOf(in *Instruction) (copies []Copy) {
	whole := kernel.Dense(p.Types[in.Out[0]].Shape())
	if in.Record.Rearranges != nil {
		return []Copy{{whole, in.Record.Rearranges(ir.Attrs(in.Attrs), p.layoutOf(in, 0))}}
	}
	rank, start := len(whole.Shape), 0
	axis := (in.Record.Joins(ir.Attrs(in.Attrs)) + rank) % rank
	for i := range in.In {
		part := p.layoutOf(in, i)
		copies = append(copies, Copy{whole.Slice(axis, start, part.Shape[axis]), part})
		start += part.Shape[axis]
	}
	return copies
}

func copyKernel(copies []Copy) customdevice.Kernel {
	return func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
		for i, c := range copies {
			kernel.Copy(ctx, kernel.View{Tensor: out[0], Layout: c.To}, kernel.View{Tensor: in[i], Layout: c.From})
		}
		return nil
	}
}
