// Package memory allocates host memory, on Go's heap and outside it, and handles elements as bytes.
package memory

import (
	"unsafe"
)

// Alignment is that of all memory from this package: a cache line, which is also what other runtimes ask of tensors.
const Alignment = 64

// New returns zeroed bytes on Go's heap, which aligns an object whose size is a multiple of [Alignment] to that. For a
// size that comes from the user, see [TryNew].
func New(size int) []byte { return Bytes(make([]uint64, Aligned(size)/8))[:size:size] }

// Aligned rounds a size up to a multiple of Alignment.
func Aligned(size int) int { return roundUp(size, Alignment) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// Bytes returns the memory of values, which must hold no pointers. It is nil if values is.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}
