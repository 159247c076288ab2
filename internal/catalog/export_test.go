package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// Affine stands for an op that has gained two attributes since its release.
func init() {
	define(Op{
		Name: "Affine", Doc: "a*scale + shift.", Operands: 1, Attrs: attrKinds{"label": ir.String}, DTypes: takes(1 << tensor.Float32),
		Optional: []Optional{{"scale", 1.0}, {"shift", 0.0}},
		Shape:    likeFirst,
		Kernel: total(func(attrs Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
			from, _ := tensor.View[float32](in[0])
			to, _ := tensor.View[float32](out)
			for i, x := range from {
				to[i] = x*float32(attrs.Float("scale")) + float32(attrs.Float("shift"))
			}
		}),
		Decompose: func(b builder, c Call) []Value {
			x := c.Operands[0]
			return []Value{b.op("Add", b.scale(x, c.Attrs.Float("scale")), b.scalar(x, c.Attrs.Float("shift")))}
		},
	})

	// Unary stands for an elementwise op that has gained one: it negates a, or else takes its absolute value.
	unary := unary(kernel.Neg, floats, Op{Name: "Unary", Doc: "-a, or |a|.", Optional: []Optional{{"abs", false}}})
	unary.Kernel = func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		if attrs.Bool("abs") {
			return Of("Abs").Kernel(ctx, site, nil, in, out)
		}
		return Of("Neg").Kernel(ctx, site, nil, in, out)
	}
	define(unary)
}
