package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A use is an operand of an instruction.
type use struct {
	*instruction
	operand int
}

// skipCopies drops each transpose and slice whose readers can all find its elements where they lie: products of matrices,
// and other copies.
func (p *program) skipCopies() {
	uses := map[int][]use{}
	for _, in := range p.instructions {
		for i := range in.reads {
			if in.takesLayout(i) {
				uses[in.reads[i]] = append(uses[in.reads[i]], use{in, i})
			}
		}
	}
	dropped := map[*instruction]*instruction{}
	for _, in := range p.instructions {
		if in.record.Rearranges != nil && p.skipCopy(in, uses[in.writes[0]]) {
			dropped[in] = nil
		}
	}
	p.replace(dropped)
	for _, in := range p.instructions {
		if in.layouts != nil && in.record.Transposes == nil {
			in.kernel = p.copyKernel(in)
		}
	}
}

// takesLayout reports whether an operand need not lie in order. Such an instruction reads all of its operands.
func (in *instruction) takesLayout(operand int) bool {
	return in.record.Rearranges != nil || in.record.Joins != nil || in.record.Transposes != nil && operand < 2
}

func (p *program) skipCopy(in *instruction, uses []use) bool {
	result := &p.storages[in.writes[0]]
	if result.output || result.size == 0 || len(uses) != result.readers {
		return false
	}
	rearranged := in.record.Rearranges(ir.Attrs(in.attrs), p.layoutOf(in, 0))
	layouts := make([]kernel.Layout, len(uses))
	for i, u := range uses {
		var ok bool
		layouts[i], ok = rearranged.Reshape(p.types[u.in[u.operand]].Shape())
		if !ok || u.record.Transposes != nil && !layouts[i].HoldsMatrices() {
			return false
		}
	}
	for i, u := range uses {
		if u.layouts == nil {
			u.layouts = map[int]kernel.Layout{}
		}
		u.in[u.operand], u.reads[u.operand], u.layouts[u.operand] = in.in[0], in.reads[0], layouts[i]
	}
	p.storages[in.reads[0]].readers += len(uses) - 1
	return true
}

// layoutOf returns how an operand lies in its slot.
func (p *program) layoutOf(in *instruction, operand int) kernel.Layout {
	if l, ok := in.layouts[operand]; ok {
		return l
	}
	return kernel.Dense(p.types[in.in[operand]].Shape())
}

// copyKernel returns the kernel of a transpose, slice or join some of whose operands do not lie in order.
func (p *program) copyKernel(in *instruction) customdevice.Kernel {
	whole := kernel.Dense(p.types[in.out[0]].Shape())
	var to, from []kernel.Layout
	if in.record.Rearranges != nil {
		to, from = append(to, whole), append(from, in.record.Rearranges(ir.Attrs(in.attrs), p.layoutOf(in, 0)))
	} else {
		rank, start := len(whole.Shape), 0
		axis := (in.record.Joins(ir.Attrs(in.attrs)) + rank) % rank
		for i := range in.in {
			part := p.layoutOf(in, i)
			to, from = append(to, whole.Slice(axis, start, part.Shape[axis])), append(from, part)
			start += part.Shape[axis]
		}
	}
	return func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
		for i, operand := range in {
			kernel.Copy(ctx, kernel.View{Tensor: out[0], Layout: to[i]}, kernel.View{Tensor: operand, Layout: from[i]})
		}
		return nil
	}
}
