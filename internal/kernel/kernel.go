// Package kernel computes on host memory, for the CPU device, the host fallback and the collectives.
//
// Callers have checked types and shapes. Results arrive uninitialized, and a kernel writes all of each. The order
// of every floating-point operation is fixed by the shapes alone, so a kernel always gives the same bits.
package kernel

//go:generate go run -C asmgen .

import (
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

type (
	integer interface {
		int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
	}
	float  interface{ float32 | float64 }
	number interface{ integer | float }
)

const dtypeCount = tensor.Float64 + 1

// An instructionSet is one implementation of the inner loops.
type instructionSet struct {
	name              string
	loops             [maxOps][dtypeCount]loop
	tilers            [dtypeCount]tiler
	uint8ToFloat32    loop
	bfloat16ToFloat32 loop

	// The rest are optional.
	prefetch    func(data *byte, lines int)
	stream      func(dst, src *byte, lines int)
	flaws       [dtypeCount]func(found *bool, data *byte, blocks int) // sets found unless some blocks of flawBytes are finite
	transposers []transposer                                          // narrowest first
	poolers     []pooler                                              // likewise
	columns     [columnKinds]columnLoop                               // for float32
	transforms  [transformKinds]func(*transformJob)

	sumDown, largestDown foldLoop
	lstm, lstmGradient   func(*cellJob) // for float32, in whole vectors
}

var active *instructionSet

// The variables of ops.go are all set by now, which an initializer of active could not count on.
func init() { active = fastest() }

func fastest() *instructionSet {
	sets := usable()
	return sets[len(sets)-1]
}

// Name says which kernels are in use: "avx512", "avx2", "neon" or "go".
func Name() string { return active.name }

// cast views memory as elements of another type.
func cast[To, From any](s []From) []To {
	var to To
	bytes := len(s) * int(unsafe.Sizeof(s[0]))
	if bytes == 0 {
		return nil
	}
	return unsafe.Slice((*To)(unsafe.Pointer(&s[0])), bytes/int(unsafe.Sizeof(to)))
}

func elements[T any](t *tensor.Tensor) []T { return cast[T](t.Bytes()) }

func sliceAt[T any](p *byte, n int) []T { return unsafe.Slice((*T)(unsafe.Pointer(p)), n) }

func address[T any](element *T) *byte { return (*byte)(unsafe.Pointer(element)) }

// first returns the address of a slice, which may be empty.
func first[T any](s []T) *byte { return address(unsafe.SliceData(s)) }

// split views a shape as [outer, length, inner] around one axis.
func split(shape tensor.Shape, axis int) (outer, length, inner int) {
	return shape[:axis].Len(), shape[axis], shape[axis+1:].Len()
}
