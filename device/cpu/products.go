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
		var packed *block
		if size := kernel.PackedSize(elements/right.Shape[len(right.Shape)-1], right); size >= compile.LargeBytes {
			packed = weight.packedFor(site, kernel.FormOf(right), size, func(memory []byte) error { return kernel.Pack(ctx, memory, right) })
		}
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

// convolve runs a convolution.
func (f *frame) convolve(ctx context.Context, site *customdevice.Site, in *compile.Instruction, operands []*tensor.Tensor, out *tensor.Tensor) error {
	c := kernel.ConvCall{Out: out, X: operands[0], Filters: operands[1], Window: in.Convolution.Window, Tail: kernel.Tail{Activation: in.Convolution.Activation}}
	if last := len(operands) - 1; in.Convolution.Adds {
		c.Tail.Addend, operands = operands[last], operands[:last]
	}
	c.Epilogue = compile.EpilogueOf(operands[2:], in.Relu)
	var packed *block
	if form, size := c.PackedForm(); in.Convolution.Weight >= 0 && size > 0 {
		packed = f.contentsOf(in.Convolution.Weight).block.packedFor(site, form, size, func(memory []byte) error { return c.Pack(ctx, memory) })
	}
	if packed != nil {
		defer packed.release()
		c.Packed = packed.memory
	}
	return c.Run(ctx)
}
