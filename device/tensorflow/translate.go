package tensorflow

import (
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A translation computes one of our ops with TensorFlow's.
type translation func(*emitter) []value

var translations = func() map[string]translation {
	all := map[string]translation{}
	for _, some := range []map[string]translation{elementwise(), sources(), layouts(), reductions(), windows()} {
		maps.Copy(all, some)
	}
	return all
}()

func one(f func(*emitter) value) translation {
	return func(e *emitter) []value { return []value{f(e)} }
}

// numeric declines the narrow and unsigned types, which many of TensorFlow's ops are not even defined for.
func numeric(f func(*emitter) value) translation {
	return one(func(e *emitter) value {
		if !slices.Contains([]tensor.DType{tensor.Float32, tensor.Float64, tensor.Int32, tensor.Int64, tensor.Bool}, e.dtype()) {
			return e.fail(customdevice.ErrDeclined)
		}
		return f(e)
	})
}

func (e *emitter) dtype() tensor.DType      { return e.types[0].DType }
func (e *emitter) shape(i int) tensor.Shape { return e.types[i].Shape() }
func (e *emitter) zero() value              { return e.scalar(e.dtype(), 0) }

func (e *emitter) reshape(x value, shape ...int) value {
	return e.op("Reshape", x, e.vector(shape...))
}

func (e *emitter) cast(x value, dtype tensor.DType) value {
	return e.op("Cast", x, with{"DstT": dtype})
}
func (e *emitter) where(condition, a, b value) value { return e.op("SelectV2", condition, a, b) }
func (e *emitter) iota(length int) value {
	return e.op("Range", e.index(0), e.index(length), e.index(1))
}

func (e *emitter) fill(t customdevice.Type, number float64) value {
	return e.op("Fill", e.vector(t.Shape()...), e.scalar(t.DType, number))
}

func view(e *emitter) value {
	if e.shape(0).Equal(e.out[0].Shape()) {
		return e.in[0]
	}
	return e.reshape(e.in[0], e.out[0].Shape()...)
}

func elementwise() map[string]translation {
	all := map[string]translation{
		"Div": one(func(e *emitter) value {
			if e.dtype().IsInteger() { // a GPU would not notice a zero divisor
				return e.fail(customdevice.ErrDeclined)
			}
			return e.op("RealDiv", e.in[0], e.in[1])
		}),
		"MulAdd": numeric(func(e *emitter) value { return e.op("AddV2", e.op("Mul", e.in[0], e.in[1]), e.in[2]) }),
		"Relu":   numeric(func(e *emitter) value { return e.where(e.op("Less", e.in[0], e.zero()), e.zero(), e.in[0]) }),
		"ReluGradient": numeric(func(e *emitter) value {
			return e.where(e.op("LessEqual", e.in[1], e.zero()), e.zero(), e.in[0])
		}),
		"FlushDenormals": one(func(e *emitter) value {
			smallest := e.scalar(e.dtype(), map[tensor.DType]float64{tensor.Float32: 0x1p-126, tensor.Float64: 0x1p-1022}[e.dtype()])
			return e.where(e.op("Less", e.op("Abs", e.in[0]), smallest), e.zero(), e.in[0])
		}),
		"Where": one(func(e *emitter) value { return e.where(e.in[0], e.in[1], e.in[2]) }),
		"Cast":  one(castAlike),
	}
	renamed := map[string]string{"Add": "AddV2", "AssignAddVariable": "AddV2", "AssignSubVariable": "Sub", "And": "LogicalAnd", "Or": "LogicalOr", "Not": "LogicalNot"}
	for _, name := range strings.Fields("Sub Mul Maximum Minimum Neg Abs Exp Log Sqrt Tanh Erf Sigmoid Softplus Equal NotEqual Less LessEqual") {
		renamed[name] = name
	}
	for ours, theirs := range renamed {
		all[ours] = numeric(func(e *emitter) value {
			if len(e.in) == 1 {
				return e.op(theirs, e.in[0])
			}
			return e.op(theirs, e.in[0], e.in[1])
		})
	}
	return all
}

// castAlike declines where TensorFlow would not saturate, or would round twice.
func castAlike(e *emitter) value {
	from, to := e.dtype(), e.out[0].DType
	if from.IsFloat() && to.IsInteger() || to.IsFloat() && to.Size() == 2 && from != tensor.Float32 {
		return e.fail(customdevice.ErrDeclined)
	}
	return e.cast(e.in[0], to)
}

func sources() map[string]translation {
	fill := one(func(e *emitter) value { return e.fill(e.out[0], e.Float("value")) })
	return map[string]translation{
		"Fill": fill, "FillLike": fill,
		"Iota":            one(func(e *emitter) value { return e.iota(e.Int("length")) }),
		"Const":           one(func(e *emitter) value { return e.upload(e.Tensor("value")) }),
		"DeviceIndex":     one(func(e *emitter) value { return e.fill(e.out[0], float64(e.replica)) }),
		"DestroyVariable": func(*emitter) []value { return nil },
		"Assert": func(e *emitter) []value {
			if !e.holds(e.in[0]) {
				e.fail(invalid.Argument("the assertion %q failed", e.Text("message")))
			}
			return nil
		},
	}
}
