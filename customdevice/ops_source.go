package customdevice

import (
	"bytes"
	"context"
	"encoding/binary"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// sourceOps make values out of attributes and shapes.
func sourceOps() []OpDef {
	fill := total(func(attrs Attrs, out *tensor.Tensor, _ []*tensor.Tensor) {
		kernel.Fill(out.Bytes(), kernel.Element(out.DType(), attrs.Float("value")))
	})
	return []OpDef{
		{
			Name: "Fill", Doc: "A value with one number in every element.",
			Attrs: attrKinds{"dtype": AttrDType, "shape": AttrInts, "value": AttrFloat},
			Shape: single(func(attrs Attrs, _ []Type) (Type, error) {
				return NewType(attrs.DType("dtype"), attrs.Ints("shape")), checkHolds(attrs.DType("dtype"), attrs.Float("value"))
			}),
			Kernel: fill,
		},
		{
			Name: "FillLike", Doc: "Fill, with the type and shape of a.", Operands: 1, Attrs: attrKinds{"value": AttrFloat},
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return in[0], checkHolds(in[0].DType, attrs.Float("value"))
			}),
			Kernel: fill,
			Decompose: func(b *Builder, op Op, _ []Buffer) []Buffer {
				return []Buffer{b.fill(op.Results[0], op.Attrs.Float("value"))}
			},
		},
		{
			Name: "Iota", Doc: "The int64 vector 0, 1, ..., length-1.", Attrs: attrKinds{"length": AttrInt},
			Shape: single(func(attrs Attrs, _ []Type) (Type, error) {
				return NewType(tensor.Int64, tensor.Shape{attrs.Int("length")}), nil
			}),
			Kernel: total(func(_ Attrs, out *tensor.Tensor, _ []*tensor.Tensor) {
				for i := range out.Len() {
					binary.NativeEndian.PutUint64(out.Bytes()[8*i:], uint64(i))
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

func random(name string, normal bool, distribution string) OpDef {
	return OpDef{
		Name: name, Operands: 2, Attrs: attrKinds{"offsets": AttrInts},
		Doc: distribution + " values with the type and shape of b, from Philox4x64-10. a is the uint64 vector of " +
			"seed, step and stream. Each replica starts at its entry of offsets in the sequence, or at 0 if there are none.",
		Shape: single(func(_ Attrs, in []Type) (Type, error) {
			if want := NewType(tensor.Uint64, tensor.Shape{3}); !in[0].Fits(want) {
				return Type{}, invalid.Argument("the key is %v; it must be %v", in[0], want)
			}
			return in[1], supports(kernel.Exp, in[1].DType)
		}),
		Kernel: func(ctx context.Context, site Site, attrs Attrs, in, out []*tensor.Tensor) error {
			offset, offsets := 0, attrs.Ints("offsets")
			if len(offsets) > 0 {
				if len(offsets) != site.Replicas || offsets[site.Replica] < 0 {
					return invalid.Argument("offsets %v must give each of the %d replicas a position", offsets, site.Replicas)
				}
				offset = offsets[site.Replica]
			}
			return kernel.Random(ctx, out[0], in[0], offset, normal)
		},
	}
}

// randomAt lets one graph draw for any part of a batch, since the offsets are no attribute.
func randomAt() OpDef {
	const keyLength = 3
	return OpDef{
		Name: "RandomAt", Operands: 2, Attrs: attrKinds{"normal": AttrBool},
		Doc: "RandomNormal if normal is set, and otherwise RandomUniform. a is their key, followed by each replica's offset.",
		Shape: single(func(_ Attrs, in []Type) (Type, error) {
			if key := in[0]; key.DType != tensor.Uint64 || len(key.Shape()) != 1 || key.Shape()[0] <= keyLength {
				return Type{}, invalid.Argument("the key is %v; it must be a uint64 vector of seed, step, stream and offsets", key)
			}
			return in[1], supports(kernel.Exp, in[1].DType)
		}),
		Kernel: func(ctx context.Context, site Site, attrs Attrs, in, out []*tensor.Tensor) error {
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
