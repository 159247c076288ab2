package customdevice

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// placementOps say where a value lives, and what is known about it there.
func placementOps() []OpDef {
	widths := attrKinds{"widths": AttrInts, "first": AttrInt, "shapes": AttrInts}
	return []OpDef{
		{Name: OpAlias, Doc: "A new reference to a.", Operands: 1, View: true, Shape: likeFirst, Kernel: copyFirst},
		view(OpDef{Name: "StopGradient", Doc: "a, as a constant to differentiation.", Operands: 1, Shape: likeFirst}),
		view(OpDef{
			Name: "Vary", Doc: "a, as a per-device value.", Operands: 1,
			Types: func(_ Attrs, in []Type, _ int) ([]Type, error) { return []Type{in[0].withKind(PerDevice)}, nil },
		}),
		{
			Name: "DeviceIndex", Doc: "The replica's index, as an int32 scalar.",
			Types: func(Attrs, []Type, int) ([]Type, error) {
				return []Type{NewType(tensor.Int32, nil).withKind(PerDevice)}, nil
			},
			Kernel: func(_ context.Context, site Site, _ Attrs, _, out []*tensor.Tensor) error {
				copy(out[0].Bytes(), kernel.Element(tensor.Int32, float64(site.Replica)))
				return nil
			},
		},
		{
			Name: OpTransfer, Operands: 1, Foreign: true, Attrs: attrKinds{"mirror": AttrBool},
			Doc: "The Foreign a, on this device: on every replica if mirror is set, and otherwise replica for replica.",
			Types: func(attrs Attrs, in []Type, _ int) ([]Type, error) {
				if attrs.Bool("mirror") {
					return []Type{NewType(in[0].DType, in[0].Shape())}, nil
				}
				return []Type{in[0]}, nil
			},
		},
		{
			Name: OpUnwrap, Doc: "a, as a Foreign value of the device that this one wraps. A Transfer to that device sends it.", Operands: 1,
			Types: func(_ Attrs, in []Type, _ int) ([]Type, error) { return []Type{in[0]}, nil },
		},
		{
			Name: OpPack, Operands: Variadic, Foreign: true, Attrs: widths, Types: packedType,
			Doc: "A per-device value from one Foreign or Host operand for each component. widths counts each component's replicas, from " +
				"replica first on. If others are in other processes, shapes lists the number of axes and their lengths for each of them all.",
		},
		{
			Name: OpUnpack, Operands: 1, Attrs: widths, Types: unpackedTypes,
			Doc: "One Foreign value for each component of a. The attributes are Pack's, but shapes is not used.",
		},
		{
			Name: OpShard, Operands: 1, Foreign: true, Types: shardedType,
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
		if part.Ragged() && len(part.shapes()) != widths[i] {
			return nil, invalid.Argument("part %d is spread over %d replicas, but its component has %d; unpack it first", i, len(part.shapes()), widths[i])
		}
		for replica := range widths[i] {
			shapes = append(shapes, part.ShapeOn(replica))
		}
	}
	shapes, err := withOthers(shapes, attrs, replicas)
	return []Type{PerDeviceType(in[0].DType, shapes)}, cmp.Or(err, sameDType(in))
}

func unpackedTypes(attrs Attrs, in []Type, replicas int) (parts []Type, err error) {
	if err := checkWidths(attrs, replicas); err != nil {
		return nil, err
	}
	start := attrs.Int("first")
	for _, width := range attrs.Ints("widths") {
		kind := PerDevice
		if width == 1 {
			kind = Mirrored
		}
		parts = append(parts, in[0].Part(start, start+width).withKind(kind))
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
