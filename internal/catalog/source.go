package catalog

import (
	"bytes"
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// sourceOps make values out of attributes and shapes.
func sourceOps() []Op {
	fill := func(ctx context.Context, _ ir.Site, attrs Attrs, _, out []*tensor.Tensor) error {
		kernel.FillTensor(ctx, out[0], attrs.Float("value"))
		return nil
	}
	return []Op{
		{
			Name: "Fill", Doc: "A value with one number in every element.",
			Attrs: attrKinds{"dtype": ir.DType, "shape": ir.Ints, "value": ir.Float},
			Shape: single(func(attrs Attrs, _ []Type) (Type, error) {
				return ir.NewType(attrs.DType("dtype"), attrs.Ints("shape")), checkHolds(attrs.DType("dtype"), attrs.Float("value"))
			}),
			Kernel: fill, Source: true, Literal: true,
		},
		{
			Name: "FillLike", Doc: "Fill, with the type and shape of a.", Operands: 1, FirstLike: 1, Attrs: attrKinds{"value": ir.Float},
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return in[0], checkHolds(in[0].DType, attrs.Float("value"))
			}),
			Kernel: fill, Source: true, Literal: true,
			Decompose: func(b builder, c Call) []Value {
				return []Value{b.fill(c.Results[0].DType, c.Results[0].Shape(), c.Attrs.Float("value"))}
			},
		},
		{
			Name: "Const", Doc: "The tensor. It stands for an upload in a graph.", Attrs: attrKinds{"value": ir.Tensor},
			Shape: single(func(attrs Attrs, _ []Type) (Type, error) { return ir.TypeOf(attrs.Tensor("value")), nil }),
			Kernel: total(func(attrs Attrs, out *tensor.Tensor, _ []*tensor.Tensor) {
				copy(out.Bytes(), attrs.Tensor("value").Bytes())
			}),
			Literal: true,
		},
		{
			Name: "Iota", Doc: "The int64 vector 0, 1, ..., length-1.", Attrs: attrKinds{"length": ir.Int},
			Shape: single(func(attrs Attrs, _ []Type) (Type, error) {
				return ir.NewType(tensor.Int64, tensor.Shape{attrs.Int("length")}), nil
			}),
			Kernel: total(func(_ Attrs, out *tensor.Tensor, _ []*tensor.Tensor) {
				indices, _ := tensor.View[int64](out) // the shape rule has chosen the type
				for i := range indices {
					indices[i] = int64(i)
				}
			}),
		},
		random("RandomUniform", false, "Uniform in [0, 1)"),
		random("RandomNormal", true, "Standard normal"),
		randomAt(),
	}
}

// checkHolds refuses a number that an integer type would silently change.
func checkHolds(dtype tensor.DType, value float64) error {
	if !dtype.IsInteger() || value == 0 {
		return nil
	}
	back := kernel.Element(tensor.Float64, 0)
	kernel.Convert(tensor.Float64, back, dtype, kernel.Element(dtype, value))
	if !bytes.Equal(back, kernel.Element(tensor.Float64, value)) {
		return invalid.Argument("%v cannot hold %v; use a float type, or a whole number within range", dtype, value)
	}
	return nil
}

func random(name string, normal bool, distribution string) Op {
	return Op{
		Name: name, Operands: 2, Attrs: attrKinds{"offsets": ir.Ints}, DTypes: takes(anyDType, floats),
		Effect: ByReplica, FirstLike: 2, FirstConstant: 1, Source: true, OnShards: randomOnShards(name),
		Doc: distribution + " values with the type and shape of b, from Philox4x64-10. a is the uint64 vector of " +
			"seed, step and stream. Each replica starts at its entry of offsets in the sequence, or at 0 if there are none.",
		Shape: single(func(_ Attrs, in []Type) (Type, error) {
			if want := ir.NewType(tensor.Uint64, tensor.Shape{3}); !in[0].Fits(want) {
				return Type{}, invalid.Argument("the key is %v; it must be %v", in[0], want)
			}
			return in[1], nil
		}),
		Kernel: func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
			offset, err := RandomOffset(site, attrs)
			if err != nil {
				return err
			}
			return kernel.Random(ctx, out[0], in[0], offset, normal)
		},
	}
}

// RandomOffset returns where a replica's values of RandomUniform or RandomNormal begin in the sequence.
func RandomOffset(site ir.Site, attrs Attrs) (int, error) {
	offsets := attrs.Ints("offsets")
	if len(offsets) == 0 {
		return 0, nil
	}
	if len(offsets) != site.Replicas || offsets[site.Replica] < 0 {
		return 0, invalid.Argument("offsets %v must give each of the %d replicas a position", offsets, site.Replicas)
	}
	return offsets[site.Replica], nil
}

// randomAt lets one graph draw for any part of a batch, since the offsets are no attribute.
func randomAt() Op {
	const keyLength = 3
	return Op{
		Name: "RandomAt", Operands: 2, Attrs: attrKinds{"normal": ir.Bool}, DTypes: takes(anyDType, floats),
		Effect: ByReplica, FirstLike: 2, FirstConstant: 1,
		Doc: "RandomNormal if normal is set, and otherwise RandomUniform. a is their key, followed by each replica's offset.",
		Shape: single(func(_ Attrs, in []Type) (Type, error) {
			if key := in[0]; key.DType != tensor.Uint64 || key.Rank() != 1 || key.Shape()[0] <= keyLength {
				return Type{}, invalid.Argument("the key is %v; it must be a uint64 vector of seed, step, stream and offsets", key)
			}
			return in[1], nil
		}),
		Kernel: func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
			key, err := tensor.View[uint64](in[0])
			if err != nil {
				return err
			}
			offsets := key[keyLength:]
			if len(offsets) != site.Replicas || offsets[site.Replica] > uint64(math.MaxInt-out[0].Len()) {
				return invalid.Argument("offsets %v must give each of the %d replicas a position", offsets, site.Replicas)
			}
			return kernel.Random(ctx, out[0], in[0], int(offsets[site.Replica]), attrs.Bool("normal"))
		},
	}
}

// MayBeLiteral reports whether a call is of a Literal op, or of a registered one that has the same attribute.
func (op *Op) MayBeLiteral(attrs Attrs) bool {
	return op.Literal || op == &blank && attrs["value"] != nil
}

// LiteralTensor returns the elements of a Literal op, or nil if one number stands for them all.
func LiteralTensor(attrs Attrs) *tensor.Tensor { return attrs.Tensor("value") }

// SameLiteral reports whether the attributes of two calls of Literal ops differ in no more than how many elements
// they give.
func SameLiteral(a, b Attrs) bool {
	x, y := LiteralTensor(a).Bytes(), LiteralTensor(b).Bytes()
	common := min(len(x), len(y))
	return bytes.Equal(x[:common], y[:common]) && math.Float64bits(a.Float("value")) == math.Float64bits(b.Float("value"))
}
