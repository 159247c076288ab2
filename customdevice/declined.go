package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/internal/catalog"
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
		return f.decompose(ctx, site, def.Decompose, op, operands, depth)
	case op.Name == OpAlias && f.mayShare(ctx) && canCount(operands[0]):
		shared.add(f.device, operands[0])
		return []Buffer{operands[0]}, nil
	case hasSimplerView(def, op, operands) || catalog.Of(op.Name).IsViewAt(site.ir()):
		return f.decompose(ctx, site, asViews, op, operands, depth)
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

func (f *Fallback) decompose(ctx context.Context, site Site, into func(*Builder, Op, []Buffer) []Buffer, op Op, operands []Buffer, depth int) ([]Buffer, error) {
	f.count(&f.counts.Decomposed, op.Name)
	b := &Builder{ctx: ctx, site: site, device: f, depth: depth + 1}
	defer b.release()
	return b.take(into(b, op, b.borrow(operands)))
}

const opReshape = "Reshape"

// hasSimplerView reports whether the op is a view that asViews would not turn into itself.
func hasSimplerView(def *OpDef, op Op, operands []Buffer) bool {
	if !def.View || op.Name == OpAlias || len(operands) == 0 || len(op.Results) != 1 {
		return false
	}
	from, to := operands[0].Type(), op.Results[0]
	return from.Fits(to) || op.Name != opReshape && from.DType == to.DType && from.Len(1) == to.Len(1)
}

// asViews is the decomposition of an op whose every result holds the elements of the operand in its place.
func asViews(b *Builder, op Op, operands []Buffer) []Buffer {
	results := operands[:len(op.Results)]
	for i, t := range op.Results {
		if !t.Fits(results[i].Type()) {
			results[i] = b.Apply(opReshape, Attrs{"shape": []int(t.Shape())}, results[i])
		}
	}
	return results
}

func unimplemented(message string) error { return tensor.Errorf(tensor.Unimplemented, "%s", message) }

func (f *Fallback) runOnHost(ctx context.Context, site Site, kernel Kernel, op Op, operands []Buffer) (_ []Buffer, err error) {
	in, out := make([]*tensor.Tensor, len(operands)), make([]*tensor.Tensor, len(op.Results))
	// No download makes a barrier wait for the device's earlier ops.
	if len(operands) == 0 && isCollective(op.Name) && queues(f.device) {
		if err := f.Wait(ctx, site); err != nil {
			return nil, err
		}
	}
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
