package customdevice

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/tensor"
)

// A Kind says whether a value is known to be the same on every replica.
type Kind uint8

// The kinds.
const (
	Mirrored  Kind = iota // the same on every replica, by construction
	PerDevice             // may differ between replicas
)

// String returns "mirrored" or "per-device".
func (k Kind) String() string {
	if k == Mirrored {
		return "mirrored"
	}
	return "per-device"
}

// A Type describes a value without its elements. The shapes that its methods return must not be changed.
type Type struct {
	DType  tensor.DType
	Kind   Kind
	layout *layout
}

// A layout is shared by the types that derive from one another, so most comparisons are of pointers.
type layout struct {
	shapes []tensor.Shape // one for each replica, or just one if they are all alike
	only   [1]tensor.Shape
	modest bool // no element type can make the size overflow
}

func newLayout(shapes ...tensor.Shape) *layout {
	l := &layout{modest: true}
	l.shapes = append(l.only[:0], shapes...)
	for _, shape := range shapes {
		_, err := shape.Bytes(tensor.Float64)
		l.modest = l.modest && err == nil
	}
	return l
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

func (t Type) shapes() []tensor.Shape {
	if t.layout == nil {
		return nil
	}
	return t.layout.shapes
}

// check reports why no value can have this type, if none can.
func (t Type) check() error {
	if len(t.shapes()) == 0 {
		return tensor.Errorf(tensor.Internal, "the shape rule gave a result no shape; make types with customdevice.NewType")
	}
	for i := 0; (!t.layout.modest || t.DType.Size() == 0) && i < len(t.shapes()); i++ {
		if _, err := t.ShapeOn(i).Bytes(t.DType); err != nil {
			return err
		}
	}
	return nil
}

// TypeOf returns the type of t once it is uploaded.
func TypeOf(t *tensor.Tensor) Type { return NewType(t.DType(), t.Shape()) }

// Shape returns the shape on the first replica, which is the only one for a plain device or a shape rule.
func (t Type) Shape() tensor.Shape {
	if shapes := t.shapes(); len(shapes) > 0 {
		return shapes[0]
	}
	return nil
}

// ShapeOn returns the shape on a replica, counted from the first of the device that holds the value.
func (t Type) ShapeOn(replica int) tensor.Shape {
	if len(t.shapes()) == 1 {
		replica = 0
	}
	if replica < 0 || replica >= len(t.shapes()) {
		return nil
	}
	return t.shapes()[replica]
}

// Ragged reports whether the shape differs between replicas.
func (t Type) Ragged() bool { return len(t.shapes()) > 1 }

// Part returns the type on the replicas from start up to stop.
func (t Type) Part(start, stop int) Type {
	if !t.Ragged() || start < 0 || start >= stop || stop > len(t.shapes()) {
		return t
	}
	return PerDeviceType(t.DType, t.shapes()[start:stop])
}

// Len returns the number of elements on all of the given number of replicas together.
func (t Type) Len(replicas int) int {
	total := 0
	for replica := range replicas {
		total += t.ShapeOn(replica).Len()
	}
	return total
}

// Fits reports whether the types have the same element type, and the same shape on every replica.
func (t Type) Fits(other Type) bool {
	return t.DType == other.DType && (t.layout == other.layout || t.sameShapes(other))
}

func (t Type) sameShapes(other Type) bool {
	return slices.EqualFunc(t.shapes(), other.shapes(), tensor.Shape.Equal)
}

// Equal reports whether the types fit each other and are of one kind.
func (t Type) Equal(other Type) bool { return t.Kind == other.Kind && t.Fits(other) }

// String formats the element type and shapes, as float32[2,3] or, if ragged, as float32<[2], [1]>.
func (t Type) String() string {
	if !t.Ragged() {
		return fmt.Sprintf("%v%v", t.DType, t.Shape())
	}
	shapes := make([]string, len(t.shapes()))
	for i, shape := range t.shapes() {
		shapes[i] = shape.String()
	}
	return fmt.Sprintf("%v<%s>", t.DType, strings.Join(shapes, ", "))
}

func (t Type) withDType(dtype tensor.DType) Type {
	t.DType = dtype
	return t
}

func (t Type) withKind(kind Kind) Type {
	t.Kind = kind
	return t
}
