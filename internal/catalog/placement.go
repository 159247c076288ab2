package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// placementOps say where a value lives, and what is known about it there.
func placementOps() []Op {
	widths := attrKinds{"widths": ir.Ints, "first": ir.Int, "shapes": ir.Ints}
	return []Op{
		{
			Name: "Alias", Doc: "A new reference to a.", Operands: 1, View: true,
			Shape: likeFirst, Kernel: copyFirst, Gradient: byOperand(same),
		},
		view(Op{
			Name: "StopGradient", Doc: "a, as a constant to differentiation.", Operands: 1, FirstConstant: 1,
			Func:  "StopGradient(x) returns x as a constant: no gradient flows back through it.",
			Shape: likeFirst,
		}),
		view(Op{
			Name: "Vary", Doc: "a, as a per-device value.", Operands: 1,
			Types: func(_ Attrs, in []Type, _ int) ([]Type, error) { return []Type{in[0].WithKind(ir.PerDevice)}, nil },
			Alone: uniform, Gradient: byOperand(same),
		}),
		{
			Name: "DeviceIndex", Doc: "The replica's index, as an int32 scalar.", Effect: ByReplica,
			Types: func(Attrs, []Type, int) ([]Type, error) {
				return []Type{ir.NewType(tensor.Int32, nil).WithKind(ir.PerDevice)}, nil
			},
			Alone: uniform,
			Kernel: func(_ context.Context, site ir.Site, _ Attrs, _, out []*tensor.Tensor) error {
				copy(out[0].Bytes(), kernel.Element(tensor.Int32, float64(site.Replica)))
				return nil
			},
		},
		{
			Name: "Transfer", Operands: 1, Foreign: true, Attrs: attrKinds{"mirror": ir.Bool},
			Doc: "The Foreign a, on this device: on every replica if mirror is set, and otherwise replica for replica.",
			Types: func(attrs Attrs, in []Type, _ int) ([]Type, error) {
				if attrs.Bool("mirror") {
					return []Type{ir.NewType(in[0].DType, in[0].Shape())}, nil
				}
				return []Type{in[0]}, nil
			},
			Gradient: byOperand(func(_ builder, c Backward, g Value) Value { return c.Devices.CopyTo(g, c.Operands[0]) }),
		},
		{
			Name: "Unwrap", Operands: 1, ForeignResults: true,
			Doc:   "a, as a Foreign value of the device that this one wraps. A Transfer to that device sends it.",
			Types: func(_ Attrs, in []Type, _ int) ([]Type, error) { return []Type{in[0]}, nil },
		},
		{
			Name: "Pack", Operands: Variadic, Foreign: true, Attrs: widths, Types: packedType, Gradient: unpackGradient,
			Doc: "A per-device value from one Foreign or Host operand for each component. widths counts each component's replicas, from " +
				"replica first on. If others are in other processes, shapes lists the number of axes and their lengths for each of them all.",
		},
		{
			Name: "Unpack", Operands: 1, ForeignResults: true, Attrs: widths, Types: unpackedTypes,
			Doc:      "One Foreign value for each component of a. The attributes are Pack's, but shapes is not used.",
			Gradient: byOperand(func(_ builder, c Backward, _ Value) Value { return c.Devices.PackLike(c.Gradients, c.Operands[0]) }),
		},
		{
			Name: "Shard", Operands: 1, Foreign: true, Types: shardedType,
			Doc: "The rows of the Host a, split among the replicas in order and as evenly as possible, larger parts first.",
		},
	}
}

// withOthers puts this process's shapes among those that the attributes list.
func withOthers(own []tensor.Shape, attrs Attrs, replicas int) (all []tensor.Shape, err error) {
	if len(own) == replicas {
		return own, nil
	}
	for rest := attrs.Ints("shapes"); len(rest) > 0 && rest[0] >= 0 && rest[0] < len(rest); rest = rest[1+rest[0]:] {
		all = append(all, rest[1:][:rest[0]])
	}
	if len(all) != replicas {
		return nil, invalid.Argument("the parts cover %d of %d replicas, and the others' shapes are not given; use parallel.Pack", len(own), replicas)
	}
	copy(all[attrs.Int("first"):], own)
	return all, nil
}

func checkWidths(attrs Attrs, replicas int) error {
	widths, first, sum := attrs.Ints("widths"), attrs.Int("first"), 0
	for _, width := range widths {
		sum += width
	}
	if len(widths) == 0 || first < 0 || sum > replicas-first || slices.Min(widths) < 1 || slices.Max(widths) > replicas {
		return invalid.Argument("widths %v do not describe a device of %d replicas", widths, replicas)
	}
	return nil
}

func packedType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	widths := attrs.Ints("widths")
	if len(in) != len(widths) {
		return nil, invalid.Argument("there are %d parts for %d components; give one for each", len(in), len(widths))
	}
	if err := checkWidths(attrs, replicas); err != nil {
		return nil, err
	}
	shapes := make([]tensor.Shape, 0, replicas)
	for i, part := range in {
		if part.Ragged() && len(part.Shapes()) != widths[i] {
			return nil, invalid.Argument("part %d is spread over %d replicas, but its component has %d; unpack it first", i, len(part.Shapes()), widths[i])
		}
		for replica := range widths[i] {
			shapes = append(shapes, part.ShapeOn(replica))
		}
	}
	shapes, err := withOthers(shapes, attrs, replicas)
	return []Type{ir.PerDeviceType(in[0].DType, shapes)}, cmp.Or(err, sameDType(in))
}

func unpackedTypes(attrs Attrs, in []Type, replicas int) (parts []Type, err error) {
	if err := checkWidths(attrs, replicas); err != nil {
		return nil, err
	}
	start := attrs.Int("first")
	for _, width := range attrs.Ints("widths") {
		kind := ir.PerDevice
		if width == 1 {
			kind = ir.Mirrored
		}
		parts = append(parts, in[0].Part(start, start+width).WithKind(kind))
		start += width
	}
	return parts, nil
}

func shardedType(_ Attrs, in []Type, replicas int) ([]Type, error) {
	whole := in[0].Shape()
	if len(whole) == 0 {
		return nil, invalid.Argument("a scalar has no rows to shard; replicate it instead")
	}
	return withRows(in[0], even.Parts(whole[0], replicas)), nil
}

func unpackGradient(b builder, c Backward) []Value {
	parts := b.Emit(len(c.Operands), "Unpack", c.Attrs, c.Gradients[0])
	for i, operand := range c.Operands {
		if !c.Wanted[i] || c.Devices.Together(operand, parts[i]) {
			continue
		}
		// The part was copied to each replica of its component.
		if parts[i].Kind == ir.PerDevice && operand.Kind == ir.Mirrored {
			parts[i] = builder{c.Devices.On(parts[i])}.allReduce("sum", parts[i])
		}
		parts[i] = c.Devices.CopyTo(parts[i], operand)
	}
	return parts
}
