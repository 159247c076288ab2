package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A Product is an instruction that multiplies matrices. Its operands are the factors, and then any bias.
type Product struct {
	// factors are a left one for each result, and then the right one. Those of a sum are left and right in turn.
	Factors []kernel.Layout
	Sum     bool // the results are the sum of the products, and perhaps a scalar that is finite if that is
	Weight  int  // the input that is all of the right factor, or -1
}

// describeProducts gives each product of matrices its factors.
func (p *Program) describeProducts() {
	for _, in := range p.instructions {
		if in.Record.Transposes == nil {
			continue
		}
		left, right := in.Record.Transposes(ir.Attrs(in.Attrs))
		in.Product = &Product{Weight: -1}
		for i, transposed := range []bool{left, right} {
			in.Product.Factors = append(in.Product.Factors, kernel.FactorOf(kernel.View{Layout: p.layoutOf(in, i)}, transposed).Layout)
		}
		if _, skipped := in.layouts[1]; !skipped && p.Under(in.In[1]).Input() {
			in.Product.Weight = in.Reads[1]
		}
	}
}

// stackProducts turns the members' products with one mirrored matrix into one product of all their rows, which reads and
// packs that matrix once. No row has a bearing on another, so the bits stay.
func (p *Program) stackProducts() {
	replaced := map[*Instruction]*Instruction{}
	for i := 0; i+p.Members <= len(p.instructions); i++ {
		each := p.instructions[i:][:p.Members]
		if !p.canStack(each) {
			continue
		}
		first := each[0]
		stacked := &Instruction{Nodes: first.Nodes, Record: first.Record, Member: Everyone, Relu: first.Relu}
		var factors []kernel.Layout
		for _, in := range each {
			factors = append(factors, in.Product.Factors[0])
			stacked.In, stacked.Out = append(stacked.In, in.In[0]), append(stacked.Out, in.Out[0])
			stacked.Reads, stacked.Writes = append(stacked.Reads, in.Reads...), append(stacked.Writes, in.Writes...)
			replaced[in] = nil
		}
		stacked.In = append(stacked.In, first.In[1:]...)
		stacked.Product = &Product{Factors: append(factors, first.Product.Factors[1]), Weight: first.Product.Weight}
		replaced[first] = stacked
	}
	p.replace(replaced)
}

func (p *Program) canStack(each []*Instruction) bool {
	first := each[0]
	if first.Member != 0 || first.Product == nil {
		return false
	}
	right := first.Product.Factors[1]
	if t := p.Types[first.Out[0]]; len(right.Shape) != 2 || !outweighs(t.DType, right.Shape, first.Product.Factors[0].Shape, t.Shape()) {
		return false
	}
	for member, in := range each {
		if in.Member != member || !slices.Equal(in.Nodes, first.Nodes) || !slices.Equal(in.Reads[1:], first.Reads[1:]) ||
			!in.Product.Factors[1].Equal(right) {
			return false
		}
	}
	return true
}

// outweighs reports whether a weight is large, and larger than a member's input and output together. Then less passes between
// the cores if they divide the weight than if they divide the rows.
func outweighs(dtype tensor.DType, weight, one, other tensor.Shape) bool {
	return weight.Len()*dtype.Size() >= LargeBytes && weight.Len() > one.Len()+other.Len()
}
