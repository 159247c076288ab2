// Package array computes with values as an ONNX model sees them: whole, and with their axes in the model's order.
//
// What is stored may differ from that in four ways, none of which an operator has to mind. The elements may be known on
// the host, and then whatever is computed from them alone is too. The axes may lie in another order, so a transpose costs
// nothing until an op needs it. An axis along which nothing changes may be stored once. And the examples of a batch may
// be divided among the replicas, or be more or fewer than a model with a fixed batch size believes.
//
// Failures unwind to [Env.Try], so that operators read like their mathematics.
package array

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An Array is a value of a model. It never changes. The zero Array is an input that has been left out.
type Array struct {
	env      *Env
	data     data
	shape    tensor.Shape
	order    []int // the axis that is stored at each place
	examples placement
}

// data is what is stored. It has as many axes as its array, and only that of the examples differs between replicas.
type data struct {
	handle ops.Handle
	known  *tensor.Tensor // in place of the handle
}

func (d data) shape() tensor.Shape {
	if d.known != nil {
		return d.known.Shape()
	}
	return d.handle.Type().Shape()
}

// plain returns the array that is stored as it is seen.
func (e *Env) plain(d data) Array {
	shape := d.shape()
	return Array{env: e, data: d, shape: shape, order: Axes(0, len(shape))}.checked()
}

// checked gives all empty arrays one form, so that a stored length of 0 always means a replica without examples.
func (a Array) checked() Array {
	_, err := a.shape.Bytes(a.DType())
	Require(err == nil && a.Rank() <= file.MaxRank, "a value cannot have the shape %v", a.shape)
	if a.Len() == 0 {
		a.data, a.order, a.examples = data{known: must(tensor.Zeros(a.DType(), a.shape...))}, Axes(0, a.Rank()), placement{}
	}
	return a
}

// Known returns the array of whatever tensor.From takes.
func (e *Env) Known(value any) Array { return e.plain(data{known: must(tensor.From(value))}) }

// Absent returns an array that has a shape and nothing else, until [Array.StoredIn] or [Array.Holding] gives it elements.
func (e *Env) Absent(shape tensor.Shape) Array {
	return Array{env: e, shape: shape, order: Axes(0, len(shape))}
}

// Vector returns an array of int64s.
func (e *Env) Vector(values []int) Array { return e.Known(append([]int{}, values...)) }

// Mirrored returns the array of a handle that is the same on all replicas.
func (e *Env) Mirrored(h ops.Handle) Array {
	Check(h.Err())
	return e.plain(data{handle: h})
}

// Scalar returns a number of the given type. An infinity is an integer type's limit.
func (e *Env) Scalar(dtype tensor.DType, value float64) Array {
	t := must(tensor.Zeros(dtype))
	copy(t.Bytes(), kernel.Element(dtype, value))
	return e.Known(t)
}

// Scalar returns a number of the array's type.
func (a Array) Scalar(value float64) Array { return a.env.Scalar(a.DType(), value) }

// Iota returns the int64 vector 0, 1, ..., length-1.
func (e *Env) Iota(length int) Array {
	return e.plain(e.one(func(s *ops.Scope, _ []ops.Handle) ops.Handle { return ops.Iota(s, length) }))
}

// In returns a known array for use in another environment.
func (a Array) In(e *Env) Array {
	a.env = e
	return a
}

// Stored returns what is stored of an array that is known, and nil for any other.
func (a Array) Stored() *tensor.Tensor { return a.data.known }

// StoredIn returns a known array with a handle that holds what it stores, or with none.
func (a Array) StoredIn(h ops.Handle) Array {
	a.data = data{handle: h}
	return a
}

// Holding returns an array that is [Env.Absent] as a known one.
func (a Array) Holding(t *tensor.Tensor) Array {
	a.data = data{known: t}
	return a
}

// IsZero reports whether a is the zero Array.
func (a Array) IsZero() bool { return a.order == nil }

// IsKnown reports whether the host has the elements.
func (a Array) IsKnown() bool { return a.data.known != nil }

// DType returns the type of the elements.
func (a Array) DType() tensor.DType {
	if a.IsKnown() {
		return a.data.known.DType()
	}
	return a.data.handle.DType()
}

// Shape returns a copy of the shape.
func (a Array) Shape() tensor.Shape { return append(tensor.Shape{}, a.shape...) }

// Rank returns the number of axes.
func (a Array) Rank() int { return len(a.shape) }

// Len returns the number of elements.
func (a Array) Len() int { return a.shape.Len() }

// Dim returns the length of an axis, which may count from the end.
func (a Array) Dim(axis int) int { return a.shape[a.Axis(axis)] }

// Axis checks an axis, and returns it as counted from the start.
func (a Array) Axis(axis int) int { return AxisOf(axis, a.Rank()) }

// String gives the type and the shape, as in float32[2,3].
func (a Array) String() string { return fmt.Sprintf("%v%v", a.DType(), a.shape) }

// AxisOf is Array.Axis for any array of the given rank.
func AxisOf(axis, rank int) int {
	Require(-rank <= axis && axis < rank, "there is no axis %d in a value with %d axes", axis, rank)
	return (axis + rank) % rank
}

// AxesOf is AxisOf for several, which must differ.
func AxesOf(axes []int, rank int) []int {
	counted := make([]int, 0, len(axes))
	for _, axis := range axes {
		axis = AxisOf(axis, rank)
		Require(!slices.Contains(counted, axis), "axis %d is listed twice", axis)
		counted = append(counted, axis)
	}
	return counted
}

// Axes returns those from start up to stop.
func Axes(start, stop int) []int {
	axes := []int{}
	for axis := start; axis < stop; axis++ {
		axes = append(axes, axis)
	}
	return axes
}

// Read returns the elements. If they are not known, it waits for them, which a trace cannot.
func (a Array) Read() *tensor.Tensor {
	Require(!a.IsZero(), "an input that it needs is left out")
	d := a.whole().dense().data
	if d.known != nil {
		return d.known
	}
	return must(d.handle.Read(a.env.ctx))
}

// maxSettings bounds the lists that operators read.
const maxSettings = 1 << 20

func read[T int64 | float64](a Array) []T {
	Require(!a.IsZero(), "an input that it needs is left out")
	Require(a.Len() <= maxSettings, "an input that should hold a few numbers is %v", a)
	t := a.Read()
	values := must(tensor.Zeros(tensor.DTypeOf[T](), t.Len()))
	kernel.Convert(values.DType(), values.Bytes(), t.DType(), t.Bytes())
	return must(tensor.View[T](values))
}

// Ints reads the elements as integers.
func (a Array) Ints() []int {
	ints := []int{}
	for _, value := range read[int64](a) {
		ints = append(ints, int(value))
	}
	return ints
}

// Floats reads the elements as floats.
func (a Array) Floats() []float64 { return read[float64](a) }

// Int reads the only element.
func (a Array) Int() int { return a.Item().Ints()[0] }

// Float reads the only element.
func (a Array) Float() float64 { return a.Item().Floats()[0] }

// Item returns the only element, without axes.
func (a Array) Item() Array {
	Require(!a.IsZero() && a.Len() == 1, "an input that should hold one number is %v", a)
	return a.Reshape()
}

// Number returns the only element, if there is one and it is known.
func (a Array) Number() (value float64, ok bool) {
	if !a.IsKnown() || a.Len() != 1 {
		return 0, false
	}
	return a.Float(), true
}

// Is reports whether the array is known to hold just the given number.
func (a Array) Is(value float64) bool {
	number, ok := a.Number()
	return ok && number == value
}
