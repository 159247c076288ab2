package cpu

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A product is an instruction that multiplies matrices. Its operands are the factors, and then any bias.
type product struct {
	// factors are a left one for each result, and then the right one. Those of a sum are left and right in turn.
	factors []kernel.Layout
	sum     bool // the results are the sum of the products, and perhaps a scalar that is finite if that is
	weight  int  // the input that is all of the right factor, or -1
}

// describeProducts gives each product of matrices its factors.
func (p *program) describeProducts() {
	for _, in := range p.instructions {
		if in.record.Transposes == nil {
			continue
		}
		left, right := in.record.Transposes(ir.Attrs(in.attrs))
		in.product = &product{weight: -1}
		for i, transposed := range []bool{left, right} {
			in.product.factors = append(in.product.factors, kernel.FactorOf(kernel.View{Layout: p.layoutOf(in, i)}, transposed).Layout)
		}
		if _, skipped := in.layouts[1]; !skipped && p.under(in.in[1]).input() {
			in.product.weight = in.reads[1]
		}
	}
}

// stackProducts turns the members' products with one mirrored matrix into one product of all their rows, which reads and
// packs that matrix once. No row has a bearing on another, so the bits stay.
func (p *program) stackProducts() {
	replaced := map[*instruction]*instruction{}
	for i := 0; i+p.members <= len(p.instructions); i++ {
		each := p.instructions[i:][:p.members]
		if !p.canStack(each) {
			continue
		}
		first := each[0]
		stacked := &instruction{nodes: first.nodes, record: first.record, member: everyone, relu: first.relu}
		var factors []kernel.Layout
		for _, in := range each {
			factors = append(factors, in.product.factors[0])
			stacked.in, stacked.out = append(stacked.in, in.in[0]), append(stacked.out, in.out[0])
			stacked.reads, stacked.writes = append(stacked.reads, in.reads...), append(stacked.writes, in.writes...)
			replaced[in] = nil
		}
		stacked.in = append(stacked.in, first.in[1:]...)
		stacked.product = &product{factors: append(factors, first.product.factors[1]), weight: first.product.weight}
		replaced[first] = stacked
	}
	p.replace(replaced)
}

func (p *program) canStack(each []*instruction) bool {
	first := each[0]
	if first.member != 0 || first.product == nil {
		return false
	}
	right := first.product.factors[1]
	if t := p.types[first.out[0]]; len(right.Shape) != 2 || !outweighs(t.DType, right.Shape, first.product.factors[0].Shape, t.Shape()) {
		return false
	}
	for member, in := range each {
		if in.member != member || !slices.Equal(in.nodes, first.nodes) || !slices.Equal(in.reads[1:], first.reads[1:]) ||
			!in.product.factors[1].Equal(right) {
			return false
		}
	}
	return true
}

// outweighs reports whether a weight is large, and larger than a member's input and output together. Then less passes between
// the cores if they divide the weight than if they divide the rows.
func outweighs(dtype tensor.DType, weight, one, other tensor.Shape) bool {
	return weight.Len()*dtype.Size() >= largeBytes && weight.Len() > one.Len()+other.Len()
}

// multiply runs a product.
func (f *frame) multiply(ctx context.Context, site *customdevice.Site, in *instruction, operands, out []*tensor.Tensor) error {
	factors := make([]kernel.Factor, len(in.product.factors))
	for i, layout := range in.product.factors {
		factors[i].View = kernel.View{Tensor: operands[i], Layout: layout}
	}
	if in.product.sum {
		finite, err := kernel.SumOfMatMuls(ctx, out[0], factors, len(out) > 1)
		if len(out) > 1 {
			kernel.MarkFinite(out[1], finite)
		}
		return err
	}
	var weight *block
	if in.product.weight >= 0 {
		weight = f.contentsOf(in.product.weight).block
	}
	return multiply(ctx, site, out, factors, weight, epilogueOf(operands[len(factors):], in.relu))
}

// multiply takes a left factor for each result and then the right one, which is all of weight unless that is nil.
func multiply(ctx context.Context, site *customdevice.Site, out []*tensor.Tensor, factors []kernel.Factor, weight *block, epilogue kernel.Epilogue) error {
	lefts, right := factors[:len(out)], factors[len(out)]
	if weight != nil && right.Shape.Len() > 0 {
		elements := 0
		for _, t := range out {
			elements += t.Len()
		}
		packed := weight.packedFor(ctx, site, elements/right.Shape[len(right.Shape)-1], right)
		if packed != nil {
			defer packed.release()
			right.Packed = packed.memory
		}
	}
	if len(out) == 1 {
		return kernel.MatMul(ctx, out[0], lefts[0], right, epilogue)
	}
	return kernel.StackedMatMul(ctx, out, lefts, right, epilogue)
}
