package tensor

import (
	"reflect"
	"unsafe"
)

// maxNesting ends the walk down a slice type that contains itself.
const maxNesting = 32

// From copies a Go value into a tensor: a scalar of an [Element] type, or slices or arrays of them nested to any
// depth. Go's int and uint become Int64 and Uint64, and a named type counts as its underlying one. A *Tensor is
// returned as it is.
func From(value any) (*Tensor, error) {
	if t, ok := value.(*Tensor); ok || value == nil {
		if t.DType() == 0 {
			return nil, Errorf(InvalidArgument, "the tensor is nil or zero; make one with tensor.New")
		}
		return t, nil
	}
	root := reflect.ValueOf(value)
	shape, element := layoutOf(root)
	stored := storedType(element)
	if stored == nil {
		return nil, Errorf(InvalidArgument, "cannot make a tensor from %T; give a number, a bool, or nested slices of one such type", value)
	}
	t, err := Zeros(dtypeOfValue(reflect.Zero(stored).Interface()), shape...)
	if err != nil {
		return nil, err
	}
	flat := reflect.SliceAt(stored, unsafe.Pointer(unsafe.SliceData(t.data)), t.Len())
	if _, err := flatten(flat, 0, root, shape, nil); err != nil {
		return nil, err
	}
	return t, nil
}

// layoutOf follows the first element of each level.
func layoutOf(v reflect.Value) (shape Shape, element reflect.Type) {
	for len(shape) < maxNesting && (v.Kind() == reflect.Slice || v.Kind() == reflect.Array) {
		shape = append(shape, v.Len())
		if v.Len() == 0 {
			v = reflect.Zero(v.Type().Elem())
		} else {
			v = v.Index(0)
		}
	}
	return shape, v.Type()
}

var storedTypes = map[reflect.Kind]any{
	reflect.Bool: false, reflect.Float32: float32(0), reflect.Float64: float64(0),
	reflect.Int8: int8(0), reflect.Int16: int16(0), reflect.Int32: int32(0), reflect.Int64: int64(0),
	reflect.Uint8: uint8(0), reflect.Uint16: uint16(0), reflect.Uint32: uint32(0), reflect.Uint64: uint64(0),
	reflect.Int: int64(0), reflect.Uint: uint64(0),
}

func storedType(element reflect.Type) reflect.Type {
	if element == reflect.TypeFor[F16]() || element == reflect.TypeFor[BF16]() {
		return element
	}
	return reflect.TypeOf(storedTypes[element.Kind()])
}

// flatten copies v, found at path, into flat from offset on, and returns the offset after it.
func flatten(flat reflect.Value, offset int, v reflect.Value, shape Shape, path []int) (int, error) {
	if len(shape) == 0 {
		flat.Index(offset).Set(v.Convert(flat.Type().Elem()))
		return offset + 1, nil
	}
	if v.Len() != shape[0] {
		return 0, Errorf(InvalidArgument, "the slice is ragged: the part at %v has length %d, but the first has %d; pad the parts to one length",
			Shape(path), v.Len(), shape[0])
	}
	if v.Type().Elem().Size() == 0 {
		return offset, nil // empty arrays cannot be ragged, and there may be more than can be counted through
	}
	if v.Type() == flat.Type() {
		return offset + reflect.Copy(flat.Slice(offset, flat.Len()), v), nil
	}
	path = append(path, 0)
	for i := range v.Len() {
		path[len(path)-1] = i
		var err error
		if offset, err = flatten(flat, offset, v.Index(i), shape[1:], path); err != nil {
			return 0, err
		}
	}
	return offset, nil
}
