package customdevice

import (
	"github.com/lockstep/lockstep/internal/ir"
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
	DType tensor.DType
	Kind  Kind
	layout
}

type layout = ir.Layout

func (t Type) ir() ir.Type    { return ir.Type{DType: t.DType, Kind: ir.Kind(t.Kind), Layout: t.layout} }
func typeFrom(t ir.Type) Type { return Type{t.DType, Kind(t.Kind), t.Layout} }

// NewType returns a mirrored type. It keeps shape.
func NewType(dtype tensor.DType, shape tensor.Shape) Type { return typeFrom(ir.NewType(dtype, shape)) }

// PerDeviceType returns a per-device type with the given shape on each replica. It keeps the shapes.
func PerDeviceType(dtype tensor.DType, shapes []tensor.Shape) Type {
	return typeFrom(ir.PerDeviceType(dtype, shapes))
}

// TypeOf returns the type of t once it is uploaded.
func TypeOf(t *tensor.Tensor) Type { return typeFrom(ir.TypeOf(t)) }

// Shape returns the shape on the first replica, which is the only one for a plain device or a shape rule.
func (t Type) Shape() tensor.Shape { return t.ir().Shape() }

// ShapeOn returns the shape on a replica, counted from the first of the device that holds the value.
func (t Type) ShapeOn(replica int) tensor.Shape { return t.ir().ShapeOn(replica) }

// Ragged reports whether the shape differs between replicas.
func (t Type) Ragged() bool { return t.ir().Ragged() }

// Part returns the type on the replicas from start up to stop.
func (t Type) Part(start, stop int) Type { return typeFrom(t.ir().Part(start, stop)) }

// Len returns the number of elements on all of the given number of replicas together.
func (t Type) Len(replicas int) int { return t.ir().Len(replicas) }

// Fits reports whether the types have the same element type, and the same shape on every replica.
func (t Type) Fits(other Type) bool { return t == other || t.ir().Fits(other.ir()) }

// Equal reports whether the types fit each other and are of one kind.
func (t Type) Equal(other Type) bool { return t.Kind == other.Kind && t.Fits(other) }

// String formats the element type and shapes, as float32[2,3] or, if ragged, as float32<[2], [1]>.
func (t Type) String() string { return t.ir().String() }
