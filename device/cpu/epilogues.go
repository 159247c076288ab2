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
	readers, absorbed := p.soleReaders(), map[*instruction]*instruction{}
	for _, product := range p.instructions {
		if _, gone := absorbed[product]; gone || product.record.Product == nil || len(product.nodes) > 1 {
			continue
		}
		result := p.types[product.out[0]].Shape()
		fused, last := *product, product
		absorb := func(next *instruction) {
			fused.nodes, fused.writes = append(fused.nodes, next.nodes...), next.writes
			absorbed[last], last = nil, next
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
	p.replace(absorbed)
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
