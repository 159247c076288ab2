// Package memory handles elements as bytes, for code that serves every element type.
package memory

import "unsafe"

// New returns zeroed bytes that are aligned for every element type.
func New(size int) []byte { return Bytes(make([]uint64, (size+7)/8))[:size:size] }

// Bytes returns the memory of values, which must hold no pointers. It is nil if values is.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}
