package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// definitionOf shows the record of a built-in op as its public definition.
func definitionOf(op *catalog.Op) *OpDef {
	def := &OpDef{
		Name: op.Name, Doc: op.Doc, Operands: op.Operands,
		View: op.View, Foreign: op.Foreign, Collective: op.Collective, FirstLike: op.FirstLike,
	}
	if op.Effect != catalog.Impure {
		def.JointlyPure = op.Collective || op.Effect == catalog.ByReplica
		def.Pure = !def.JointlyPure
	}
	if op.Attrs != nil {
		def.Attrs = map[string]AttrKind{}
	}
	for name, kind := range op.Attrs {
		def.Attrs[name] = AttrKind(kind)
	}
	infer := func(attrs Attrs, operands []Type, replicas int) ([]Type, error) {
		results, err := op.Infer(ir.Attrs(attrs), convert(operands, Type.ir), replicas)
		return convert(results, typeFrom), err
	}
	if op.Types != nil {
		def.Types = infer
	} else {
		def.Shape = func(attrs Attrs, operands []Type) ([]Type, error) { return infer(attrs, operands, 1) }
	}
	if kernel := op.Kernel; kernel != nil {
		def.Kernel = func(ctx context.Context, site Site, attrs Attrs, operands, results []*tensor.Tensor) error {
			return kernel(ctx, site.ir(), ir.Attrs(attrs), operands, results)
		}
	}
	if op.Decompose != nil {
		def.Decompose = func(b *Builder, called Op, operands []Buffer) []Buffer {
			c := catalog.Call{Attrs: ir.Attrs(called.Attrs), Operands: convert(operands, valueOf), Results: convert(called.Results, Type.ir)}
			return convert(op.Expand(emitter{b}, c), bufferOf)
		}
	}
	return def
}

// An emitter lets a built-in decomposition write to a Builder.
type emitter struct{ *Builder }

func (e emitter) Emit(results int, op string, attrs ir.Attrs, operands ...ir.Value) []ir.Value {
	return convert(e.ApplyN(results, op, Attrs(attrs), convert(operands, bufferOf)...), valueOf)
}

func valueOf(b Buffer) ir.Value  { return ir.Value{Type: b.Type().ir(), Ref: b} }
func bufferOf(v ir.Value) Buffer { return v.Ref.(Buffer) }

func convert[From, To any](from []From, each func(From) To) []To {
	if from == nil {
		return nil
	}
	to := make([]To, len(from))
	for i := range from {
		to[i] = each(from[i])
	}
	return to
}
