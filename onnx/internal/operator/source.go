package operator

import (
	"math"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/tensor"
)

func sourceOperators() []*Operator {
	const seeded = "draws from the step's seed, and not from its own"
	return []*Operator{
		{Name: "Constant", Attributes: "value value_float value_floats value_int value_ints", Compute: one(func(n *Node, _ []Array) Array {
			return n.Known(Constant(n.Attributes))
		})},
		{Name: "ConstantOfShape", Inputs: "#input", Attributes: "value", Compute: one(func(n *Node, in []Array) Array {
			return n.Known(attribute(n.Attributes, "value", tensor.Scalar[float32](0))).Item().Expand(in[0].Ints()...)
		})},
		{Name: "Range", Inputs: "#start #limit #delta", Attributes: "stash_type", Compute: widened(one(progression))},
		{Name: "EyeLike", Inputs: "~input", Attributes: "dtype k", Compute: one(func(n *Node, in []Array) Array {
			x := in[0]
			require(x.Rank() == 2, "its input is %v, and must be a matrix", x)
			return diagonals(n, x.Dim(0), x.Dim(1)).Equal(n.Known(n.Int("k", 0))).Cast(n.DType("dtype", x.DType()))
		})},
		{Name: "RandomUniform", Attributes: "shape dtype seed low high", Note: seeded, Compute: one(random(false))},
		{Name: "RandomNormal", Attributes: "shape dtype seed mean scale", Note: seeded, Compute: one(random(true))},
		{Name: "RandomUniformLike", Inputs: "~input", Attributes: "dtype seed low high", Note: seeded, Compute: one(random(false))},
		{Name: "RandomNormalLike", Inputs: "~input", Attributes: "dtype seed mean scale", Note: seeded, Compute: one(random(true))},
		{Name: "Bernoulli", Inputs: "input", Attributes: "dtype seed", Note: seeded, Compute: one(func(n *Node, in []Array) Array {
			return in[0].Random(in[0].DType(), false).Less(in[0]).Cast(n.DType("dtype", in[0].DType()))
		})},
	}
}

// Constant returns the value of a Constant node.
func Constant(a Attributes) *tensor.Tensor {
	require(len(a) == 1, "it has %d values, and must have one", len(a))
	var value any
	switch {
	case a.Has("value"):
		return attribute[*tensor.Tensor](a, "value", nil)
	case a.Has("value_float"):
		value = float32(a.Float("value_float", 0))
	case a.Has("value_floats"):
		floats := []float32{}
		for _, f := range attribute[[]float64](a, "value_floats", nil) {
			floats = append(floats, float32(f))
		}
		value = floats
	case a.Has("value_int"):
		value = a.Int("value_int", 0)
	default:
		value = a.Ints("value_ints")
	}
	t, err := tensor.From(value)
	array.Check(err)
	return t
}

func progression(n *Node, in []Array) Array {
	start, delta := in[0].Item(), in[2].Item()
	span := in[1].Float() - start.Float()
	if start.DType().IsInteger() { // which a float may not hold exactly
		span = float64(in[1].Int() - start.Int())
	}
	count := max(math.Ceil(span/delta.Float()), 0)
	require(delta.Float() != 0 && count < 1<<53, "there is no end to going from %v to %v in steps of %v", start.Float(), in[1].Float(), delta.Float())
	return n.Iota(int(count)).Cast(start.DType()).Mul(delta).Add(start)
}

// diagonals returns a matrix of the number of each element's diagonal: its column less its row.
func diagonals(n *Node, rows, columns int) Array {
	return n.Iota(columns).Sub(n.Iota(rows).Unsqueeze(1))
}

func random(normal bool) func(n *Node, in []Array) Array {
	return func(n *Node, in []Array) Array {
		if len(in) == 0 {
			in = []Array{n.Scalar(tensor.Float32, 0).Expand(n.Ints("shape")...)}
		}
		values := in[0].Random(n.DType("dtype", in[0].DType()), normal)
		if normal {
			return values.Times(n.Float("scale", 1)).Plus(n.Float("mean", 0))
		}
		return values.Times(n.Float("high", 1) - n.Float("low", 0)).Plus(n.Float("low", 0))
	}
}
