package optest

import (
	"math"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

func isBool(dtype tensor.DType) bool      { return dtype == tensor.Bool }
func isFullFloat(dtype tensor.DType) bool { return dtype == tensor.Float32 || dtype == tensor.Float64 }
func isNumber(dtype tensor.DType) bool    { return dtype.IsInteger() || isFullFloat(dtype) }

// domains holds the ops that do not take every type.
var domains = sync.OnceValue(func() map[string]func(tensor.DType) bool {
	all := map[string]func(tensor.DType) bool{}
	add := func(takes func(tensor.DType) bool, names string) {
		for name := range strings.FieldsSeq(names) {
			all[name] = takes
		}
	}
	add(isBool, "And Or Not")
	add(func(dtype tensor.DType) bool { return isBool(dtype) || isNumber(dtype) }, "Equal NotEqual")
	add(isNumber, `Add Sub Mul Div MulAdd Maximum Minimum Neg Abs Relu ReluGradient Less LessEqual
		AssignAddVariable AssignSubVariable ScatterAdd Sum SumLike Max Min ArgMax MatMul`)
	add(isFullFloat, `Exp Log Sqrt Tanh Erf Sigmoid Softplus FlushDenormals RandomUniform RandomNormal RandomAt Count AllFinite
		Conv2D Conv2DInputGradient Conv2DFilterGradient MaxPool2D MaxPool2DGradient AveragePool2D AveragePool2DGradient
		Softmax LogSoftmax CrossEntropy CrossEntropyGradient`)
	return all
})

// Takes reports whether an op must work on values of a type: those that are not its indices, conditions or keys.
func Takes(name string, attributes customdevice.Attrs, dtype tensor.DType) bool {
	switch name {
	case "Fill", "FillLike":
		value := attributes.Float("value")
		return !dtype.IsInteger() || !math.IsInf(value, 0) && toFloat(dtype, FromFloat(dtype, value)) == value
	case "AllReduce", "Reduce", "ReduceScatter":
		return dtype.IsFloat() || dtype.IsInteger() && attributes.Text("reduction") != "mean"
	}
	takes, limited := domains()[name]
	return !limited || takes(dtype)
}
