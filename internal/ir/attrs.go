package ir

import "github.com/lockstep/lockstep/tensor"

// Attrs holds an op's attributes. The getters return the zero value for one that is absent.
type Attrs map[string]any

// An AttrKind is the type of an attribute, as customdevice names it.
type AttrKind string

// The kinds of attribute that built-in ops take.
const (
	Bool   AttrKind = "bool"
	Int    AttrKind = "int"
	Float  AttrKind = "float64"
	String AttrKind = "string"
	Ints   AttrKind = "[]int"
	DType  AttrKind = "tensor.DType"
	Tensor AttrKind = "*tensor.Tensor"
)

// KindOf returns the kind of an attribute's value, or "" if it is none of those above.
func KindOf(value any) AttrKind {
	switch value.(type) {
	case bool:
		return Bool
	case int:
		return Int
	case float64:
		return Float
	case string:
		return String
	case []int:
		return Ints
	case tensor.DType:
		return DType
	case *tensor.Tensor:
		return Tensor
	}
	return ""
}

//go:noinline // it has many callers, and programs are to stay small
func get[T any](a Attrs, name string) T {
	value, _ := a[name].(T)
	return value
}

// Bool returns an attribute of that kind.
func (a Attrs) Bool(name string) bool { return get[bool](a, name) }

// Int returns an attribute of that kind.
func (a Attrs) Int(name string) int { return get[int](a, name) }

// Float returns an attribute of that kind.
func (a Attrs) Float(name string) float64 { return get[float64](a, name) }

// Text returns an attribute of the kind String.
func (a Attrs) Text(name string) string { return get[string](a, name) }

// Ints returns an attribute of that kind, which must not be changed.
func (a Attrs) Ints(name string) []int { return get[[]int](a, name) }

// DType returns an attribute of that kind.
func (a Attrs) DType(name string) tensor.DType { return get[tensor.DType](a, name) }

// Tensor returns an attribute of that kind.
func (a Attrs) Tensor(name string) *tensor.Tensor { return get[*tensor.Tensor](a, name) }
