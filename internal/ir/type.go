// Package ir holds the terms in which the built-in ops are defined: types, attributes, the site of a kernel, and the
// [Emitter] that decompositions and gradients write to. It lies beneath package customdevice, whose public types are
// made of these.
package ir

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/tensor"
)

// A Kind says whether a value is known to be the same on every replica.
type Kind uint8

// The kinds, which customdevice numbers alike.
const (
	Mirrored Kind = iota
	PerDevice
)

// A Type describes a value without its elements. The shapes that its methods return must not be changed.
type Type struct {
	DType tensor.DType
	Kind  Kind
	Layout
}

// A Layout is a value's shape on each replica. It has no exported method, so that a public type can embed it.
type Layout struct{ shared *layout }

// A layout is shared by the types that derive from one another, so most comparisons are of pointers.
type layout struct {
	shapes []tensor.Shape // one for each replica, or just one if they are all alike
	only   [1]tensor.Shape
	hash   uint64
	modest bool // no element type can make the size overflow
}

func (l Layout) embedded() Layout { return l }

// LayoutOf returns the layout that a type embeds.
func LayoutOf[T interface{ embedded() Layout }](t T) Layout { return t.embedded() }

func newLayout(shapes ...tensor.Shape) Layout {
	l := &layout{modest: true}
	l.shapes = append(l.only[:0], shapes...)
	for _, shape := range shapes {
		_, err := shape.Bytes(tensor.Float64)
		l.modest = l.modest && err == nil
		l.hash = mixAll(l.hash, shape)
	}
	return Layout{l}
}

// NewType returns a mirrored type. It keeps shape.
func NewType(dtype tensor.DType, shape tensor.Shape) Type {
	return Type{dtype, Mirrored, newLayout(shape)}
}

// PerDeviceType returns a per-device type with the given shape on each replica. It keeps the shapes.
func PerDeviceType(dtype tensor.DType, shapes []tensor.Shape) Type {
	if len(shapes) > 1 && !slices.ContainsFunc(shapes[1:], func(s tensor.Shape) bool { return !s.Equal(shapes[0]) }) {
		shapes = shapes[:1]
	}
	return Type{dtype, PerDevice, newLayout(shapes...)}
}

// TypeOf returns the type of t once it is uploaded.
func TypeOf(t *tensor.Tensor) Type { return NewType(t.DType(), t.Shape()) }

// Shapes returns a shape for each replica, or just one if they are all alike.
func (t Type) Shapes() []tensor.Shape {
	if t.shared == nil {
		return nil
	}
	return t.shared.shapes
}

// Check reports why no value can have this type, if none can.
func (t Type) Check() error {
	if len(t.Shapes()) == 0 {
		return tensor.Errorf(tensor.Internal, "the shape rule gave a result no shape; make types with customdevice.NewType")
	}
	if t.shared.modest && t.DType.Size() > 0 {
		return nil
	}
	for _, shape := range t.Shapes() {
		if _, err := shape.Bytes(t.DType); err != nil {
			return err
		}
	}
	return nil
}

// Shape returns the shape on the first replica. It is not inlined, so that programs stay small.
//
//go:noinline
func (t Type) Shape() tensor.Shape {
	if shapes := t.Shapes(); len(shapes) > 0 {
		return shapes[0]
	}
	return nil
}

// Rank returns the number of axes on the first replica.
func (t Type) Rank() int { return len(t.Shape()) }

// ShapeOn returns the shape on a replica.
func (t Type) ShapeOn(replica int) tensor.Shape {
	shapes := t.Shapes()
	if len(shapes) == 1 {
		return shapes[0]
	}
	if replica < 0 || replica >= len(shapes) {
		return nil
	}
	return shapes[replica]
}

// Ragged reports whether the shape differs between replicas.
func (t Type) Ragged() bool { return len(t.Shapes()) > 1 }

// Dim returns the length of an axis, which may count from the end, or -1 if the replicas do not agree on it.
func (t Type) Dim(axis int) int {
	rank := t.Rank()
	if axis < -rank || axis >= rank {
		return -1
	}
	axis = (axis + rank) % rank
	for _, shape := range t.Shapes() {
		if len(shape) != rank || shape[axis] != t.Shape()[axis] {
			return -1
		}
	}
	return t.Shape()[axis]
}

// Part returns the type on the replicas from start up to stop.
func (t Type) Part(start, stop int) Type {
	if !t.Ragged() || start < 0 || start >= stop || stop > len(t.Shapes()) {
		return t
	}
	return PerDeviceType(t.DType, t.Shapes()[start:stop])
}

// Len returns the number of elements on all of the given number of replicas together.
func (t Type) Len(replicas int) int {
	total := 0
	for replica := range replicas {
		total += t.ShapeOn(replica).Len()
	}
	return total
}

// Offsets returns where each replica's elements begin, when those of all are counted in order.
func (t Type) Offsets(replicas int) []int {
	offsets := make([]int, max(replicas, 0))
	for replica := 1; replica < replicas; replica++ {
		offsets[replica] = offsets[replica-1] + t.ShapeOn(replica-1).Len()
	}
	return offsets
}

// Fits reports whether the types have the same element type, and the same shape on every replica.
func (t Type) Fits(other Type) bool {
	return t.DType == other.DType && (t.shared == other.shared || t.sameShapes(other))
}

func (t Type) sameShapes(other Type) bool {
	return slices.EqualFunc(t.Shapes(), other.Shapes(), tensor.Shape.Equal)
}

// String formats the element type and shapes, as float32[2,3] or, if ragged, as float32<[2], [1]>.
func (t Type) String() string {
	if !t.Ragged() {
		return fmt.Sprintf("%v%v", t.DType, t.Shape())
	}
	shapes := make([]string, len(t.Shapes()))
	for i, shape := range t.Shapes() {
		shapes[i] = shape.String()
	}
	return fmt.Sprintf("%v<%s>", t.DType, strings.Join(shapes, ", "))
}

// WithDType returns the type with other elements.
func (t Type) WithDType(dtype tensor.DType) Type {
	t.DType = dtype
	return t
}

// WithKind returns the type with another kind.
func (t Type) WithKind(kind Kind) Type {
	t.Kind = kind
	return t
}
