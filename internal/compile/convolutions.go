package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
)

// A Convolution is an instruction whose operands are the images, the filters, any bias, and any addend.
type Convolution struct {
	Window     kernel.Window
	Weight     int        // the input that is the filters, or -1
	Adds       bool       // its last operand is added after the epilogue, as in a residual block
	Activation *kernel.Op // comes last, if it is not nil
}

// describeConvolutions also gives each the sum and the activation that follow its epilogue.
func (p *Program) describeConvolutions() {
	readers, absorbed := p.soleReaders(), map[*Instruction]*Instruction{}
	for _, in := range p.instructions {
		if in.Record.Window == nil || in.Convolution != nil {
			continue
		}
		result := p.Types[in.Out[0]].Shape()
		c := &Convolution{Window: in.Record.Window(ir.Attrs(in.Attrs), p.Types[in.In[1]].Shape()), Weight: -1}
		if p.Under(in.In[1]).Input() {
			c.Weight = in.Reads[1]
		}
		fused, last := *in, in
		fused.Convolution = c
		follows := func(loop kernel.Op) *Instruction {
			next := readers[last.Writes[0]]
			_, taken := absorbed[next] // by the convolution that gives its other operand
			if next == nil || taken || !next.is(loop) || len(next.Nodes) > 1 || next.Member != in.Member || p.Types[next.Out[0]].Shape().Len() != result.Len() {
				return nil
			}
			return next
		}
		absorb := func(next *Instruction) {
			fused.Nodes, fused.Writes = slices.Concat(fused.Nodes, next.Nodes), next.Writes
			fused.Out = []Slot{p.newSlot(p.Types[in.Out[0]], next.Writes[0])}
			absorbed[last], last = nil, next
		}
		if add := follows(kernel.Add); add != nil {
			if other := 1 - slices.Index(add.Reads, last.Writes[0]); p.Types[add.In[other]].Shape().Len() == result.Len() {
				fused.In, fused.Reads, c.Adds = append(slices.Clone(fused.In), add.In[other]), append(slices.Clone(fused.Reads), add.Reads[other]), true
				absorb(add)
			}
		}
		for _, activation := range []*kernel.Op{&kernel.Relu, &kernel.Relu6} {
			if next := follows(*activation); next != nil && c.Activation == nil {
				c.Activation = activation
				absorb(next)
			}
		}
		*last = fused // in the last one's place, where the addend is ready
	}
	p.replace(absorbed)
}
