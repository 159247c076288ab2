package tensorflow

import (
	"cmp"
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A value is a TFE_TensorHandle.
type value uintptr

// An emitter runs the ops of TensorFlow's that stand for one of ours. After a failure it runs nothing more.
type emitter struct {
	*status
	customdevice.Attrs
	device     *device
	replica    int
	in         []value
	types, out []customdevice.Type // of the operands and of the results
	made       []value
}

func (e *emitter) finish() {
	for _, v := range e.made {
		e.freeHandle(uintptr(v))
	}
	e.close()
}

func (e *emitter) fail(err error) value {
	e.err = cmp.Or(e.err, err)
	return 0
}

func (e *emitter) own(handle uintptr) value {
	if e.failed() {
		return 0
	}
	e.handles.Add(1)
	e.made = append(e.made, value(handle))
	return value(handle)
}

// onHost copies t into a handle on TensorFlow's first CPU, from where an op takes it to where it is needed.
func (e *emitter) onHost(t *tensor.Tensor) value {
	if e.err != nil {
		return 0
	}
	shape := t.Shape()
	object := dynlib.Call(e.allocateTensor, dataTypes[t.DType()], uintptr(unsafe.Pointer(&foreign.Lengths(shape)[0])), uintptr(len(shape)), uintptr(len(t.Bytes())))
	defer dynlib.Call(e.deleteTensor, object)
	if object == 0 || copy(e.bytesOf(object), t.Bytes()) < len(t.Bytes()) {
		return e.fail(tensor.Errorf(tensor.ResourceExhausted, "TensorFlow cannot allocate %d bytes; release handles, or use smaller batches", len(t.Bytes())))
	}
	return e.own(dynlib.Call(e.newHandle, object, e.object))
}

func (e *emitter) bytesOf(object uintptr) []byte {
	data := dynlib.Call(e.tensorData, object)
	if data == 0 {
		return nil
	}
	return unsafe.Slice((*byte)(dynlib.Pointer(data)), dynlib.Call(e.tensorByteSize, object))
}

func (e *emitter) upload(t *tensor.Tensor) value {
	source := e.onHost(t)
	if e.err != nil {
		return 0
	}
	return e.own(dynlib.Call(e.copyToDevice, uintptr(source), e.device.context.object, uintptr(unsafe.Pointer(e.device.placement)), e.object))
}

func (e *emitter) download(v value, typ customdevice.Type) *tensor.Tensor {
	t, err := tensor.Zeros(typ.DType, typ.Shape()...)
	if e.fail(err); e.err != nil {
		return nil
	}
	object := dynlib.Call(e.resolve, uintptr(v), e.object)
	if e.failed() {
		return nil
	}
	defer dynlib.Call(e.deleteTensor, object)
	if data := e.bytesOf(object); copy(t.Bytes(), data) != len(data) || len(data) != len(t.Bytes()) {
		e.fail(tensor.Errorf(tensor.Internal, "TensorFlow gave %d bytes for %v", len(data), typ))
		return nil
	}
	return t
}

// with holds the attributes of an op of TensorFlow's, apart from those that its inputs imply.
type with map[string]any

// op runs one that has one result. An argument is an input, a list of inputs, or attributes.
func (e *emitter) op(name string, arguments ...any) value {
	if e.err != nil {
		return 0
	}
	op := dynlib.Call(e.newOp, e.device.context.object, uintptr(unsafe.Pointer(dynlib.CString(name))), e.object)
	if e.failed() {
		return 0
	}
	defer dynlib.Call(e.deleteOp, op)
	dynlib.Call(e.setDevice, op, uintptr(unsafe.Pointer(e.device.placement)), e.object)
	for i := 0; !e.failed() && i < len(arguments); i++ {
		switch argument := arguments[i].(type) {
		case value:
			dynlib.Call(e.addInput, op, uintptr(argument), e.object)
		case []value:
			dynlib.Call(e.addInputList, op, uintptr(unsafe.Pointer(&argument[0])), uintptr(len(argument)), e.object)
		default:
			for name, attr := range argument.(with) {
				e.set(op, dynlib.CString(name), attr)
			}
		}
	}
	if e.err != nil {
		return 0
	}
	result, count := new(uintptr), new(int32(1))
	dynlib.Call(e.execute, op, uintptr(unsafe.Pointer(result)), uintptr(unsafe.Pointer(count)), e.object)
	return e.own(*result)
}

func (e *emitter) set(op uintptr, name *byte, attr any) {
	switch attr := attr.(type) {
	case bool:
		dynlib.Call(e.setBool, op, uintptr(unsafe.Pointer(name)), map[bool]uintptr{true: 1}[attr])
	case string:
		dynlib.Call(e.setString, op, uintptr(unsafe.Pointer(name)), uintptr(unsafe.Pointer(dynlib.CString(attr))), uintptr(len(attr)))
	case tensor.DType:
		dynlib.Call(e.setType, op, uintptr(unsafe.Pointer(name)), dataTypes[attr])
	default:
		list := attr.([]int)
		dynlib.Call(e.setIntList, op, uintptr(unsafe.Pointer(name)), uintptr(unsafe.Pointer(&foreign.Lengths(list)[0])), uintptr(len(list)))
	}
}

func (e *emitter) constant(t *tensor.Tensor, err error) value {
	e.fail(err)
	return e.onHost(t)
}

func (e *emitter) scalar(dtype tensor.DType, number float64) value {
	return e.constant(tensor.WrapBytes(dtype, nil, kernel.Element(dtype, number)))
}

func (e *emitter) index(number int) value { return e.onHost(tensor.Scalar(int64(number))) }

func (e *emitter) vector(numbers ...int) value {
	return e.constant(tensor.Wrap(foreign.Lengths(numbers)[:len(numbers)]))
}

// narrow is vector for the inputs that must be int32.
func (e *emitter) narrow(numbers ...int) value {
	narrowed := make([]int32, len(numbers))
	for i, n := range numbers {
		if narrowed[i] = int32(n); n > math.MaxInt32 {
			return e.fail(customdevice.ErrDeclined)
		}
	}
	return e.constant(tensor.Wrap(narrowed))
}

func (e *emitter) holds(condition value) bool {
	t := e.download(e.op("All", e.op("Reshape", condition, e.vector(-1)), e.index(0)), customdevice.NewType(tensor.Bool, nil))
	return t != nil && t.Bytes()[0] != 0
}
