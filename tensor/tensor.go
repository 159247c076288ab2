package tensor

import (
	"bytes"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/memory"
)

// A Tensor is a dense, row-major array in host memory. A nil or zero Tensor is invalid: its DType is 0, and
// functions that take one return an error.
type Tensor struct {
	dtype DType
	shape Shape
	data  []byte
	terms //nolint:unused // package memory reaches it through a promoted method
}

type terms = memory.Terms //nolint:unused // hides the name of the embedded field

// New returns a tensor that holds a copy of values. With no shape it is a vector.
func New[T Element](values []T, shape ...int) (*Tensor, error) {
	t, err := Wrap(values, shape...)
	if err != nil {
		return nil, err
	}
	t.data, err = t.copyOfData()
	if err != nil {
		return nil, err
	}
	return t, nil
}

// Scalar returns a tensor with no axes.
func Scalar[T Element](value T) *Tensor {
	return &Tensor{dtype: DTypeOf[T](), data: memory.Bytes([]T{value})}
}

// Zeros returns a tensor of zeros. One larger than the machine's memory, or than ulimit allows, is ResourceExhausted.
func Zeros(dtype DType, shape ...int) (*Tensor, error) {
	size, err := Shape(shape).Bytes(dtype)
	if err != nil {
		return nil, err
	}
	t := &Tensor{dtype: dtype, shape: slices.Clone(shape)}
	t.data, err = t.allocate(size)
	if err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Tensor) allocate(size int) ([]byte, error) {
	data, err := memory.TryNew(size)
	if err != nil {
		return nil, Errorf(ResourceExhausted, "a %v tensor of shape %v: %w", t.dtype, t.shape, err)
	}
	return data, nil
}

func (t *Tensor) copyOfData() ([]byte, error) {
	data, err := t.allocate(len(t.data))
	copy(data, t.data)
	return data, err
}

// Wrap is [New] without the copy: the tensor shares values.
func Wrap[T Element](values []T, shape ...int) (*Tensor, error) {
	if len(shape) == 0 {
		shape = Shape{len(values)}
	}
	return WrapBytes(DTypeOf[T](), shape, memory.Bytes(values))
}

// WrapBytes returns a tensor that shares data, which holds its elements in the machine's byte order and is aligned
// to their size. The bytes of a Bool tensor must be 0 or 1.
func WrapBytes(dtype DType, shape Shape, data []byte) (*Tensor, error) {
	size, err := shape.Bytes(dtype)
	if err != nil {
		return nil, err
	}
	if size != len(data) {
		return nil, Errorf(InvalidArgument, "shape %s needs %d %v values (%d bytes), but %d bytes were given",
			shape.String(), shape.Len(), dtype, size, len(data))
	}
	if size > 0 && uintptr(unsafe.Pointer(&data[0]))%uintptr(dtype.Size()) != 0 {
		return nil, Errorf(InvalidArgument, "%v data must be aligned to %d bytes; copy it into tensor.Zeros", dtype, dtype.Size())
	}
	return &Tensor{dtype: dtype, shape: slices.Clone(shape), data: data[:size:size]}, nil
}

// Values returns a copy of t's elements in row-major order. T must be t's element type.
func Values[T Element](t *Tensor) ([]T, error) {
	values, err := View[T](t)
	if err != nil || len(values) == 0 {
		return values, err
	}
	data, err := t.copyOfData()
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&data[0])), len(values)), nil
}

// View is [Values] without the copy. A kernel writes its results through it.
func View[T Element](t *Tensor) ([]T, error) {
	if want := DTypeOf[T](); t.DType() != want {
		return nil, Errorf(InvalidArgument, "the tensor's type is %v, not %v; ask for that type, or cast it first", t.DType(), want)
	}
	if len(t.data) == 0 {
		return []T{}, nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&t.data[0])), t.Len()), nil
}

// Item returns the only element of t.
func Item[T Element](t *Tensor) (item T, err error) {
	values, err := View[T](t)
	if err != nil {
		return item, err
	}
	if len(values) != 1 {
		return item, Errorf(InvalidArgument, "shape %v has %d elements, not one; use tensor.Values", t.shape, len(values))
	}
	return values[0], nil
}

// DType returns the type of the elements.
func (t *Tensor) DType() DType {
	if t == nil {
		return 0
	}
	return t.dtype
}

// Shape returns a copy of the shape.
//
//go:noinline
func (t *Tensor) Shape() Shape { // inlined into every kernel, it would make each program larger
	if t == nil {
		return nil
	}
	return slices.Clone(t.shape)
}

// Len returns the number of elements.
func (t *Tensor) Len() int {
	if t.DType() == 0 {
		return 0
	}
	return t.shape.Len()
}

// Bytes returns the elements' memory, without a copy.
func (t *Tensor) Bytes() []byte {
	if t == nil {
		return nil
	}
	return t.data
}

// Clone returns a tensor that shares no memory with t.
func (t *Tensor) Clone() *Tensor {
	if t == nil {
		return nil
	}
	data := memory.New(len(t.data))
	copy(data, t.data)
	return &Tensor{dtype: t.dtype, shape: t.shape, data: data}
}

// Rows returns the part of t from start up to stop along axis 0. It shares t's memory.
func (t *Tensor) Rows(start, stop int) (*Tensor, error) {
	shape := t.Shape()
	if len(shape) == 0 || start < 0 || start > stop || stop > shape[0] {
		return nil, Errorf(InvalidArgument, "a tensor of shape %v has no rows %d to %d", shape, start, stop)
	}
	shape[0] = stop - start
	row := shape[1:].Len() * t.dtype.Size()
	return &Tensor{dtype: t.dtype, shape: shape, data: t.data[start*row : stop*row : stop*row]}, nil
}

// Equal reports whether the tensors have the same type, shape and bits. So NaN equals itself, and 0 is not -0.
func (t *Tensor) Equal(other *Tensor) bool {
	if t == nil || other == nil {
		return t == other
	}
	return t.dtype == other.dtype && t.shape.Equal(other.shape) && bytes.Equal(t.data, other.data)
}
