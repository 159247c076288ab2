package ccl

import (
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A Buffer is one member's input and output, without their Go type.
type Buffer struct {
	dtype    tensor.DType
	shape    tensor.Shape // nil for a slice
	dst, src []byte
}

// BufferOf returns the buffer of two slices, which it does not copy.
func BufferOf[T tensor.Element](dst, src []T) Buffer {
	return Buffer{dtype: tensor.DTypeOf[T](), dst: memory.Bytes(dst), src: memory.Bytes(src)}
}

func (b *Buffer) length() int { return len(b.src) / max(b.dtype.Size(), 1) }

// String reads only the input, since a leader may be giving the buffer its output.
func (b *Buffer) String() string {
	if b.shape != nil {
		return fmt.Sprintf("%v%v", b.dtype, b.shape)
	}
	return fmt.Sprintf("%v[%d]", b.dtype, b.length())
}

// fit makes dst the given number of bytes long.
func (b *Buffer) fit(size int) (err error) {
	if len(b.dst) < size {
		b.dst, err = allocate(size)
	}
	if err == nil {
		b.dst = b.dst[:size]
	}
	return err
}

// allocate is for a size that grows with the members' buffers.
func allocate(size int) ([]byte, error) {
	data, err := memory.TryNew(size)
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the collective %w", err)
	}
	return data, nil
}

// Typed views the result of [Comm.Do] as elements.
func Typed[T tensor.Element](data []byte, err error) ([]T, error) {
	if err != nil {
		return nil, err
	}
	if cap(data) == 0 {
		return []T{}, nil
	}
	size := tensor.DTypeOf[T]().Size()
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), cap(data)/size)[:len(data)/size], nil
}

func span(b []byte) (start, stop uintptr) {
	start = uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return start, start + uintptr(len(b))
}

// overlap reports whether a and b share memory, and whether one then lies within the other.
func overlap(a, b []byte) (shared, nested bool) {
	aStart, aStop := span(a)
	bStart, bStop := span(b)
	common := min(aStop, bStop) - max(aStart, bStart)
	return max(aStart, bStart) < min(aStop, bStop), common == uintptr(min(len(a), len(b)))
}

func copyUnlessSame(dst, src []byte) {
	if len(src) > 0 && &dst[0] != &src[0] {
		copy(dst, src)
	}
}
