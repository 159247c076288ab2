package customdevice

import (
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// An Op is one application of an [OpDef], already checked. A wrapper that changes it changes a copy, and gets the
// copy's Results from [OpDef.Infer] if they are affected.
type Op struct {
	Name    string
	Attrs   Attrs
	Results []Type
}

// The ops that move values between devices. Their definitions say more.
const (
	OpAlias    = "Alias"
	OpTransfer = "Transfer"
	OpUnwrap   = "Unwrap"
	OpPack     = "Pack"
	OpUnpack   = "Unpack"
	OpShard    = "Shard"
)

// The ops of graphs.
const (
	OpCall  = "Call"
	OpConst = "Const"
)

// hasForeignResults reports whether the op's results are Foreign.
func (op Op) hasForeignResults() bool { return op.Name == OpUnpack || op.Name == OpUnwrap }

// Attrs holds an op's attributes. Each is a bool, int, float64, string, []int, tensor.DType,
// *tensor.Tensor or *Graph.
// The typed getters return the zero value for one that is absent.
type Attrs map[string]any

// An AttrKind is the type of an attribute.
type AttrKind string

// The kinds of attribute.
const (
	AttrBool   AttrKind = "bool"
	AttrInt    AttrKind = "int"
	AttrFloat  AttrKind = "float64"
	AttrString AttrKind = "string"
	AttrInts   AttrKind = "[]int"
	AttrDType  AttrKind = "tensor.DType"
	AttrTensor AttrKind = "*tensor.Tensor"
	AttrGraph  AttrKind = "*customdevice.Graph"
)

func kindOfAttr(value any) AttrKind {
	if _, ok := value.(*Graph); ok {
		return AttrGraph
	}
	return AttrKind(ir.KindOf(value))
}

// revise returns the name and the attributes under which a call goes to devices.
func revise(name string, attrs Attrs) (string, Attrs) {
	name, revised := catalog.Revise(name, ir.Attrs(attrs))
	return name, Attrs(revised)
}

// Bool returns an AttrBool.
func (a Attrs) Bool(name string) bool { return ir.Attrs(a).Bool(name) }

// Int returns an AttrInt.
func (a Attrs) Int(name string) int { return ir.Attrs(a).Int(name) }

// Float returns an AttrFloat.
func (a Attrs) Float(name string) float64 { return ir.Attrs(a).Float(name) }

// Text returns an AttrString.
func (a Attrs) Text(name string) string { return ir.Attrs(a).Text(name) }

// Ints returns an AttrInts, which must not be changed.
func (a Attrs) Ints(name string) []int { return ir.Attrs(a).Ints(name) }

// DType returns an AttrDType.
func (a Attrs) DType(name string) tensor.DType { return ir.Attrs(a).DType(name) }

// Tensor returns an AttrTensor.
func (a Attrs) Tensor(name string) *tensor.Tensor { return ir.Attrs(a).Tensor(name) }

// Clone returns a copy that shares with a only what never changes.
func (a Attrs) Clone() Attrs {
	clone := maps.Clone(a)
	for name, value := range a {
		if ints, ok := value.([]int); ok {
			clone[name] = slices.Clone(ints)
		}
	}
	return clone
}

// Equal reports whether the two hold the same attributes. Floats are compared by their bits.
func (a Attrs) Equal(other Attrs) bool {
	if len(a) != len(other) || len(a) == 0 || reflect.ValueOf(a).UnsafePointer() == reflect.ValueOf(other).UnsafePointer() {
		return len(a) == len(other)
	}
	return maps.EqualFunc(a, other, func(x, y any) bool {
		switch x := x.(type) {
		case []int:
			y, ok := y.([]int)
			return ok && slices.Equal(x, y)
		case *tensor.Tensor:
			y, ok := y.(*tensor.Tensor)
			return ok && x.Equal(y)
		case float64:
			y, ok := y.(float64)
			return ok && math.Float64bits(x) == math.Float64bits(y)
		}
		return kindOfAttr(x) != "" && x == y
	})
}

// String formats the attributes on one line, in order of name.
func (a Attrs) String() string {
	var fields []string
	for _, name := range slices.Sorted(maps.Keys(a)) {
		format, value := "%s=%v", a[name]
		if g, ok := value.(*Graph); ok && g != nil {
			value = g.name
		}
		if kindOfAttr(value) == AttrString {
			format = "%s=%q"
		}
		fields = append(fields, fmt.Sprintf(format, name, value))
	}
	return strings.Join(fields, " ")
}

// A CallError says which call failed, on which device, and from which line.
type CallError struct {
	Call     string // the op's name, or Upload, Download or Wait
	Device   Name   // zero if the call had no device
	Replica  int
	Replicas int // 1 or less if the failure is not that of one replica among several
	Line     string
	Err      error
}

// Error formats the failure on one line.
func (e *CallError) Error() string {
	text := e.Call
	if e.Device != (Name{}) {
		text += " on " + e.Device.brief()
	}
	if e.Replicas > 1 {
		text += fmt.Sprintf(" (replica %d of %d)", e.Replica, e.Replicas)
	}
	if e.Line != "" {
		text += " at " + e.Line
	}
	return fmt.Sprintf("%s: %v", text, e.Err)
}

// Unwrap returns the cause.
func (e *CallError) Unwrap() error { return e.Err }

// Is gives the error a code even if its cause has none.
func (e *CallError) Is(target error) bool {
	code, ok := target.(tensor.Code)
	return ok && code == tensor.CodeOf(e.Err)
}
