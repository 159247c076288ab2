package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// maxDecompositionDepth ends a decomposition that leads back to its own op.
const maxDecompositionDepth = 16

func (f *Fallback) fallBack(ctx context.Context, site Site, op Op, operands []Buffer, depth int) ([]Buffer, error) {
	def, err := LookupOp(op.Name)
	switch {
	case err != nil:
		return nil, err
	case op.Name == OpCall:
		return f.runGraph(ctx, site, op.Graph(), operands)
	case f.replicas > 1:
		return nil, unimplemented("it was declined above a parallel device; fallback works on the components, so decline it there")
	case def.Decompose != nil && depth < maxDecompositionDepth:
		f.count(&f.counts.Decomposed, op.Name)
		b := &Builder{ctx: ctx, site: site, device: f, depth: depth + 1}
		defer b.release()
		return b.take(def.Decompose(b, op, b.borrow(operands)))
	case op.Name == OpTransfer:
		return f.copyThroughHost(ctx, site, operands[0].(Foreign))
	case def.Kernel == nil:
		return nil, unimplemented("the device declined the op, which has no host kernel; implement it on the device, or give it a Kernel")
	case f.strict:
		return nil, unimplemented("the device declined the op, and strict fallback refuses to run it on the host")
	}
	f.count(&f.counts.OnHost, op.Name)
	return f.runOnHost(ctx, site, def.Kernel, op, operands)
}

func unimplemented(message string) error { return tensor.Errorf(tensor.Unimplemented, "%s", message) }

func (f *Fallback) runOnHost(ctx context.Context, site Site, kernel Kernel, op Op, operands []Buffer) (_ []Buffer, err error) {
	in, out := make([]*tensor.Tensor, len(operands)), make([]*tensor.Tensor, len(op.Results))
	for i, b := range operands {
		if in[i], err = f.Download(ctx, site, b); err != nil {
			return nil, err
		}
	}
	for i, t := range op.Results {
		if out[i], err = tensor.Zeros(t.DType, t.Shape()...); err != nil {
			return nil, err
		}
	}
	if err := kernel(ctx, site, op.Attrs, in, out); err != nil {
		return nil, err
	}
	return f.uploadAll(ctx, site, out)
}

func (f *Fallback) uploadAll(ctx context.Context, site Site, tensors []*tensor.Tensor) ([]Buffer, error) {
	var results []Buffer
	for _, t := range tensors {
		b, err := f.Upload(ctx, site, t)
		if err != nil {
			freeAll(f, results)
			return nil, err
		}
		results = append(results, b)
	}
	return results, nil
}
