package customdevice

import (
	"context"
	"slices"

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

// A Builder runs the ops of a decomposition on one replica, and frees those results that the decomposition does not
// return. After a failure it runs nothing more, and the op fails with that cause.
type Builder struct {
	ctx    context.Context
	site   Site
	device *Fallback
	depth  int
	made   []*built
	err    error
}

// built is a buffer as a decomposition holds it.
type built struct {
	buffer Buffer // nil after a failure
	owned  bool
}

func (v *built) Type() Type {
	if v.buffer == nil {
		return Type{}
	}
	return v.buffer.Type()
}

// Apply runs an op that has one result. Each operand is one of the decomposition's own, or came from Apply.
func (b *Builder) Apply(name string, attrs Attrs, operands ...Buffer) Buffer {
	result := &built{}
	if b.err == nil {
		result.buffer, b.err = b.apply(name, attrs.Clone(), operands)
		result.owned = b.err == nil
		b.made = append(b.made, result)
	}
	return result
}

func (b *Builder) apply(name string, attrs Attrs, operands []Buffer) (Buffer, error) {
	def, err := LookupOp(name)
	if err != nil {
		return nil, err
	}
	buffers, types := make([]Buffer, len(operands)), make([]Type, len(operands))
	for i, operand := range operands {
		buffers[i], types[i] = operand.(*built).buffer, operand.Type()
	}
	op := Op{Name: name, Attrs: attrs}
	if op.Results, err = def.Infer(attrs, types, 1); err != nil {
		return nil, tensor.Errorf(tensor.Internal, "the decomposition misuses %s: %w", name, err)
	}
	if len(op.Results) != 1 {
		return nil, tensor.Errorf(tensor.Internal, "the decomposition applies %s, which does not have exactly one result", name)
	}
	results, err := b.device.execute(b.ctx, &b.site, &op, buffers, b.depth)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

func (b *Builder) borrow(operands []Buffer) []Buffer {
	borrowed := make([]Buffer, len(operands))
	for i, operand := range operands {
		borrowed[i] = &built{buffer: operand}
	}
	return borrowed
}

// take turns what a decomposition returned into references for the caller.
func (b *Builder) take(returned []Buffer) ([]Buffer, error) {
	values := make([]*built, len(returned))
	for i, r := range returned {
		if values[i] = r.(*built); !values[i].owned || slices.Contains(values[:i], values[i]) {
			values[i] = b.Apply(OpAlias, nil, r).(*built)
		}
	}
	if b.err != nil {
		return nil, b.err
	}
	results := make([]Buffer, len(values))
	for i, v := range values {
		results[i], v.owned = v.buffer, false
	}
	return results, nil
}

func (b *Builder) release() {
	for _, v := range b.made {
		if v.owned {
			b.device.Free(v.buffer)
		}
	}
}

func (b *Builder) fill(t Type, value float64) Buffer {
	return b.Apply("Fill", Attrs{"dtype": t.DType, "shape": []int(t.Shape()), "value": value})
}

func (b *Builder) zero(like Buffer) Buffer { return b.fill(NewType(like.Type().DType, nil), 0) }

func (b *Builder) reshape(x Buffer, shape []int) Buffer {
	return b.Apply("Reshape", Attrs{"shape": shape}, x)
}
