package customdevice

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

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
	return b.ApplyN(1, name, attrs, operands...)[0]
}

// ApplyN is [Builder.Apply] for an op with n results. It returns n buffers even if it fails.
func (b *Builder) ApplyN(n int, name string, attrs Attrs, operands ...Buffer) []Buffer {
	var buffers []Buffer
	if b.err == nil {
		buffers, b.err = b.apply(n, name, attrs.Clone(), operands)
	}
	results := make([]Buffer, max(n, 0))
	for i := range results {
		result := &built{}
		if b.err == nil {
			result.buffer, result.owned = buffers[i], true
		}
		results[i], b.made = result, append(b.made, result)
	}
	return results
}

func (b *Builder) apply(n int, name string, attrs Attrs, operands []Buffer) ([]Buffer, error) {
	name, attrs = revise(name, attrs)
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
	if len(op.Results) != n {
		return nil, tensor.Errorf(tensor.Internal, "the decomposition applies %s, which has %d results, not %d; ask for them with Builder.ApplyN", name, len(op.Results), n)
	}
	return b.device.execute(b.ctx, &b.site, &op, buffers, b.depth)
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
		values[i] = r.(*built)
		if !values[i].owned || slices.Contains(values[:i], values[i]) {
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
