package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// multiply runs a product.
func (f *frame) multiply(ctx context.Context, site *customdevice.Site, in *compile.Instruction, operands, out []*tensor.Tensor) error {
	factors := make([]kernel.Factor, len(in.Product.Factors))
	for i, layout := range in.Product.Factors {
		factors[i].View = kernel.View{Tensor: operands[i], Layout: layout}
	}
	if in.Product.Sum {
		finite, err := kernel.SumOfMatMuls(ctx, out[0], factors, len(out) > 1)
		if len(out) > 1 {
			kernel.MarkFinite(out[1], finite)
		}
		return err
	}
	var weight *block
	if in.Product.Weight >= 0 {
		weight = f.contentsOf(in.Product.Weight).block
	}
	return multiply(ctx, site, out, factors, weight, compile.EpilogueOf(operands[len(factors):], in.Relu))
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
