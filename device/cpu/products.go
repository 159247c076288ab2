package cpu

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// soleReaders returns, for each storage that only one instruction needs, that instruction.
func (p *program) soleReaders() map[int]*instruction {
	readers := map[int]*instruction{}
	for _, in := range p.instructions {
		for _, s := range in.reads {
			if p.storages[s].readers == 1 && !p.storages[s].output {
				readers[s] = in
			}
		}
	}
	return readers
}

// fuseEpilogues has a product or a convolution add its bias and apply its ReLU while each tile is still in registers.
func (p *program) fuseEpilogues() {
	readers, absorbed := p.soleReaders(), map[*instruction]bool{}
	for _, product := range p.instructions {
		if product.record.Product == nil || absorbed[product] || len(product.nodes) > 1 {
			continue
		}
		result := p.types[product.out[0]].Shape()
		fused, last := *product, product
		absorb := func(next *instruction) {
			fused.nodes, fused.writes = append(fused.nodes, next.nodes...), next.writes
			absorbed[last], last = true, next
		}
		if add := readers[last.writes[0]]; add != nil && add.is(kernel.Add) && len(add.nodes) == 1 {
			bias := 1 - slices.Index(add.reads, last.writes[0])
			if sum := p.types[add.out[0]].Shape(); sum.Equal(result) && p.types[add.in[1-bias]].Shape().Equal(result) &&
				p.types[add.in[bias]].Shape().Equal(result[len(result)-1:]) {
				fused.in, fused.reads = append(slices.Clone(fused.in), add.in[bias]), append(slices.Clone(fused.reads), add.reads[bias])
				absorb(add)
			}
		}
		if next := readers[last.writes[0]]; next != nil && next.is(kernel.Relu) && p.types[next.out[0]].Shape().Equal(result) {
			fused.relu = true
			absorb(next)
		}
		if last != product {
			fused.out, fused.kernel = last.out, withEpilogue(product.record.Product, fused.relu)
			*last = fused // in the last one's place, where the bias is ready
		}
	}
	p.instructions = slices.DeleteFunc(p.instructions, func(in *instruction) bool { return absorbed[in] })
}

func withEpilogue(product catalog.Product, relu bool) customdevice.Kernel {
	return func(ctx context.Context, _ customdevice.Site, attrs customdevice.Attrs, in, out []*tensor.Tensor) error {
		return product(ctx, ir.Attrs(attrs), out[0], in[0], in[1], epilogueOf(in[2:], relu))
	}
}

func epilogueOf(bias []*tensor.Tensor, relu bool) kernel.Epilogue {
	if len(bias) == 0 {
		return kernel.Epilogue{Relu: relu}
	}
	return kernel.Epilogue{Bias: bias[0], Relu: relu}
}

// stackProducts turns the members' products with one mirrored matrix into one product of all their rows, which reads and
// packs that matrix once. No row has a bearing on another, so the bits stay.
func (p *program) stackProducts() {
	replaced := map[*instruction]*instruction{}
	for i := 0; i+p.members <= len(p.instructions); i++ {
		products := p.instructions[i:][:p.members]
		if !p.canStack(products) {
			continue
		}
		first := products[0]
		stacked := &instruction{nodes: first.nodes, record: first.record, member: everyone}
		for _, product := range products {
			stacked.in, stacked.out = append(stacked.in, product.in[0]), append(stacked.out, product.out[0])
			stacked.reads, stacked.writes = append(stacked.reads, product.reads...), append(stacked.writes, product.writes...)
			replaced[product] = nil
		}
		stacked.in = append(stacked.in, first.in[1:]...)
		stacked.kernel = stackedProduct(products)
		replaced[first] = stacked
	}
	p.replace(replaced)
}

func (p *program) canStack(products []*instruction) bool {
	first := products[0]
	if first.member != 0 || first.record.Transposes == nil {
		return false
	}
	transposeA, _ := first.record.Transposes(ir.Attrs(first.attrs))
	right := p.under(first.in[1])
	if transposeA || right.member != everyone || len(p.types[first.in[1]].Shape()) != 2 || right.size < largeBytes {
		return false
	}
	for member, product := range products {
		if product.member != member || !slices.Equal(product.nodes, first.nodes) || !slices.Equal(product.reads[1:], first.reads[1:]) {
			return false
		}
	}
	return true
}

// stackedProduct returns a kernel that takes each member's left operand, then the right one and any bias.
func stackedProduct(products []*instruction) customdevice.Kernel {
	_, transposeB := products[0].record.Transposes(ir.Attrs(products[0].attrs))
	relu := products[0].relu
	return func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
		lefts, rest := in[:len(out)], in[len(out):]
		return kernel.StackedMatMul(ctx, out, lefts, rest[0], transposeB, epilogueOf(rest[1:], relu))
	}
}

// sumOfProducts returns a kernel that takes both operands of each member in turn. It gives the sum and, if there is a
// second result, whether that is finite.
func sumOfProducts(products []*instruction) customdevice.Kernel {
	transposeA, transposeB := products[0].record.Transposes(ir.Attrs(products[0].attrs))
	return func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
		finite, err := kernel.SumOfMatMuls(ctx, out[0], in, transposeA, transposeB, len(out) > 1)
		if len(out) > 1 {
			kernel.MarkFinite(out[1], finite)
		}
		return err
	}
}
