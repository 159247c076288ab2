package dlpack

import (
	"cmp"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// These mirror dlpack.h, version 1.

const (
	majorVersion, minorVersion = 1, 0
	readOnly, isCopied         = 1, 2 // flags
	cpuDevice                  = 1
	cudaHost, rocmHost         = 3, 11 // host memory that a GPU's driver has pinned
)

type dataType struct {
	code, bits uint8
	lanes      uint16
}

var dataTypes = [...]dataType{
	tensor.Int8: {0, 8, 1}, tensor.Int16: {0, 16, 1}, tensor.Int32: {0, 32, 1}, tensor.Int64: {0, 64, 1},
	tensor.Uint8: {1, 8, 1}, tensor.Uint16: {1, 16, 1}, tensor.Uint32: {1, 32, 1}, tensor.Uint64: {1, 64, 1},
	tensor.Float16: {2, 16, 1}, tensor.Float32: {2, 32, 1}, tensor.Float64: {2, 64, 1}, tensor.BFloat16: {4, 16, 1}, tensor.Bool: {6, 8, 1},
}

type dlTensor struct {
	data           unsafe.Pointer
	deviceType, _  int32
	rank           int32
	dtype          dataType
	shape, strides *int64
	byteOffset     uint64
}

// Versioned is C's DLManagedTensorVersioned. Convert pointers to and from it with [unsafe.Pointer].
type Versioned struct {
	major, minor uint32
	_, deleter   uintptr
	flags        uint64
	tensor       dlTensor
}

// Legacy is C's DLManagedTensor, which came before [Versioned] and cannot say that its memory is read-only.
type Legacy struct {
	tensor     dlTensor
	_, deleter uintptr
}

// Managed is either of DLPack's structs.
type Managed interface{ Versioned | Legacy }

// Delete calls the struct's deleter, as its consumer must. Use it for an export that nobody took.
func Delete[M Managed](m *M) {
	var deleter uintptr
	switch m := any(m).(type) {
	case *Versioned:
		deleter = cmp.Or(m, &Versioned{}).deleter
	case *Legacy:
		deleter = cmp.Or(m, &Legacy{}).deleter
	}
	if deleter != 0 {
		dynlib.Call(deleter, uintptr(unsafe.Pointer(m)))
	}
}
