// Package memory handles elements as bytes, for code that serves every element type.
package memory

import (
	"context"
	"unsafe"
)

// New returns zeroed bytes that are aligned for every element type.
func New(size int) []byte { return Bytes(make([]uint64, (size+7)/8))[:size:size] }

// Bytes returns the memory of values, which must hold no pointers. It is nil if values is.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}

type sharingKey struct{}

// WithSharing lets CPU devices skip the copy in an upload or a download. Nobody may write to such a tensor, so no
// wrapper may lie between, and a downloaded one is valid only while its buffer is.
func WithSharing(ctx context.Context) context.Context {
	return context.WithValue(ctx, sharingKey{}, true)
}

// Sharing reports whether ctx is from [WithSharing].
func Sharing(ctx context.Context) bool { return ctx.Value(sharingKey{}) != nil }
