package plugin

import (
	"bytes"
	"maps"
	"runtime"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/tensor"
)

// These mirror lockstep_plugin.h.

const (
	abiVersion = 1
	entryPoint = "lockstep_plugin_init"
	declined   = -1
	oneThread  = 1
)

type status struct {
	code    int32
	message [508]byte
}

func (s *status) err() error {
	text, _, _ := bytes.Cut(s.message[:], []byte{0})
	switch code := tensor.Code(s.code); {
	case s.code == 0:
		return nil
	case s.code == declined:
		return customdevice.ErrDeclined
	case code <= tensor.Unauthenticated:
		return tensor.Errorf(code, "the plug-in says %q", text)
	}
	return tensor.Errorf(tensor.Unknown, "the plug-in says %q, with code %d", text, s.code)
}

type value struct {
	dtype, rank int32
	shape       *int64
	bytes       uint64
	buffer      uintptr
}

const (
	attrBool = iota + 1
	attrInt
	attrFloat
	attrString
	attrInts
	attrDType
)

type attr struct {
	name          *byte
	kind, integer int64
	number        float64
	data          unsafe.Pointer
	length        int64
}

type op struct {
	size                                 uint64
	name                                 *byte
	attrs                                **attr
	operands, results                    **value
	attrCount, operandCount, resultCount int32
	replica, replicas                    int32
	queue                                uintptr
	id                                   int64
}

type node struct {
	op                *op
	operands, results *int32
}

type graph struct {
	size                               uint64
	name                               *byte
	inputs                             **value
	nodes                              **node
	outputs                            *int32
	inputCount, nodeCount, outputCount int32
}

type failure struct {
	status
	id, node int64
}

func newFailure() *failure { return &failure{id: -1, node: -1} }

type functions struct {
	abiVersion, size                          uint32
	deviceType                                uintptr
	deviceCount                               int32
	flags                                     uint32
	open, close, upload, download, freeBuffer uintptr
	execute                                   uintptr
	compile, run, freeProgram                 uintptr
	openQueue, wait, closeQueue               uintptr
}

// arguments builds structs for one call, and pins all that they point to.
type arguments struct{ runtime.Pinner }

func pinned[T any](a *arguments, pointer *T) *T {
	if pointer != nil {
		a.Pin(pointer)
	}
	return pointer
}

func (a *arguments) value(t customdevice.Type, buffer uintptr) *value {
	shape := t.Shape()
	return pinned(a, &value{int32(t.DType), int32(len(shape)), pinned(a, &foreign.Lengths(shape)[0]), uint64(shape.Len() * t.DType.Size()), buffer})
}

// op returns one that has no queue and no replica yet.
func (a *arguments) op(name string, attrs []*attr, operands, results []*value) *op {
	return pinned(a, &op{
		size: uint64(unsafe.Sizeof(op{})), name: pinned(a, dynlib.CString(name)),
		attrs: pinned(a, unsafe.SliceData(attrs)), attrCount: int32(len(attrs)),
		operands: pinned(a, unsafe.SliceData(operands)), operandCount: int32(len(operands)),
		results: pinned(a, unsafe.SliceData(results)), resultCount: int32(len(results)),
	})
}

// values returns some that have no buffers yet.
func (a *arguments) values(types []customdevice.Type) []*value {
	values := make([]*value, len(types))
	for i, t := range types {
		values[i] = a.value(t, 0)
	}
	return values
}

// attrs reports false if one is of a kind that the interface does not carry.
func (a *arguments) attrs(attrs customdevice.Attrs) (all []*attr, ok bool) {
	for _, name := range slices.Sorted(maps.Keys(attrs)) {
		c := pinned(a, &attr{name: pinned(a, dynlib.CString(name))})
		switch v := attrs[name].(type) {
		case bool:
			if c.kind = attrBool; v {
				c.integer = 1
			}
		case int:
			c.kind, c.integer = attrInt, int64(v)
		case float64:
			c.kind, c.number = attrFloat, v
		case string:
			c.kind, c.data, c.length = attrString, unsafe.Pointer(pinned(a, dynlib.CString(v))), int64(len(v))
		case []int:
			c.kind, c.data, c.length = attrInts, unsafe.Pointer(pinned(a, &foreign.Lengths(v)[0])), int64(len(v))
		case tensor.DType:
			c.kind, c.integer = attrDType, int64(v)
		default:
			return nil, false
		}
		all = append(all, c)
	}
	return all, true
}
