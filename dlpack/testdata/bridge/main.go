// Bridge is a C library through which exchange.py uses lockstep.
package main

import "C"

import (
	"context"
	"runtime"
	"unsafe"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/dlpack"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

var (
	device = cpu.New(0)
	held   ops.Handle
)

func main() {}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func hold(body func(*ops.Scope) ops.Handle) {
	old := held
	must(0, ops.Run(context.Background(), device, func(s *ops.Scope) error { held = s.Keep(body(s)); return nil }))
	old.Release()
}

//export take
func take(m unsafe.Pointer, versioned bool) {
	hold(func(s *ops.Scope) ops.Handle {
		if versioned {
			return dlpack.ImportHandle(s, (*dlpack.Versioned)(m))
		}
		return dlpack.ImportHandle(s, (*dlpack.Legacy)(m))
	})
}

//export square
func square() { hold(func(s *ops.Scope) ops.Handle { return ops.MatMul(s, held, held) }) }

// ones runs an op with no line of a user's on the stack, while cgo's C wrapper may hold an argument in place of a frame pointer.
//
//export ones
func ones(rows, columns int32) unsafe.Pointer {
	hold(func(s *ops.Scope) ops.Handle { return ops.Fill(s, tensor.Float32, 1, int(rows), int(columns)) })
	return give(false)
}

//export give
func give(versioned bool) unsafe.Pointer {
	if versioned {
		return unsafe.Pointer(must(dlpack.ExportHandle[dlpack.Versioned](context.Background(), held)))
	}
	return unsafe.Pointer(must(dlpack.ExportHandle[dlpack.Legacy](context.Background(), held)))
}

// drop releases the handle, and returns the bytes that are still in use.
//
//export drop
func drop() int64 {
	held.Release()
	runtime.GC()
	return device.Memory().InUse
}
