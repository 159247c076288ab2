package compile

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
func (p *Program) soleReaders() map[int]*Instruction {
	readers := map[int]*Instruction{}
	for _, in := range p.instructions {
		for _, s := range in.Reads {
			if p.Storages[s].Readers == 1 && !p.Storages[s].Output {
				readers[s] = in
			}
		}
	}
	return readers
}

// fuseEpilogues has a product or a convolution add its bias and apply its ReLU while each tile is still in registers.
func (p *Program) fuseEpilogues() {
	readers, absorbed := p.soleReaders(), map[*Instruction]*Instruction{}
	for _, product := range p.instructions {
		if _, gone := absorbed[product]; gone || product.Record.Product == nil || len(product.Nodes) > 1 {
			continue
		}
		result := p.Types[product.Out[0]].Shape()
		fused, last := *product, product
		absorb := func(next *Instruction) {
			fused.Nodes, fused.Writes = append(fused.Nodes, next.Nodes...), next.Writes
			absorbed[last], last = nil, next
		}
		if add := readers[last.Writes[0]]; add != nil && add.is(kernel.Add) && len(add.Nodes) == 1 {
			bias := 1 - slices.Index(add.Reads, last.Writes[0])
			if sum := p.Types[add.Out[0]].Shape(); sum.Equal(result) && p.Types[add.In[1-bias]].Shape().Equal(result) &&
				p.Types[add.In[bias]].Shape().Equal(result[len(result)-1:]) {
				fused.In, fused.Reads = append(slices.Clone(fused.In), add.In[bias]), append(slices.Clone(fused.Reads), add.Reads[bias])
				absorb(add)
			}
		}
		if next := readers[last.Writes[0]]; next != nil && next.is(kernel.Relu) && p.Types[next.Out[0]].Shape().Equal(result) {
			fused.Relu = true
			absorb(next)
		}
		if last != product {
			fused.Out, fused.Kernel = last.Out, withEpilogue(product.Record.Product, fused.Relu)
			*last = fused // in the last one's place, where the bias is ready
		}
	}
	p.replace(absorbed)
}

func withEpilogue(product catalog.Product, relu bool) customdevice.Kernel {
	return func(ctx context.Context, _ customdevice.Site, attrs customdevice.Attrs, in, out []*tensor.Tensor) error {
		return product(ctx, ir.Attrs(attrs), out[0], in[0], in[1], EpilogueOf(in[2:], relu))
	}
}

// EpilogueOf returns that of an instruction, given those of its operands that follow the factors.
func EpilogueOf(bias []*tensor.Tensor, relu bool) kernel.Epilogue {
	if len(bias) == 0 {
		return kernel.Epilogue{Relu: relu}
	}
	return kernel.Epilogue{Bias: bias[0], Relu: relu}
}
