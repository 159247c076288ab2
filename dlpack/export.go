// Package dlpack exchanges tensors with other runtimes in this process, such as NumPy and PyTorch, without copying. It
// needs no cgo, and works on Linux and macOS.
//
// Values never change in lockstep, so the other side must not write to memory that it shares with us.
package dlpack

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/clone"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An export keeps in place all that C can reach, until its deleter runs.
type export struct {
	runtime.Pinner
	tensor  *tensor.Tensor // a pin does nothing for memory outside Go's heap
	release func()
}

var exports sync.Map // by the address of the struct

// deleter is made once, since a process can have only so many callbacks.
var deleter = sync.OnceValue(func() uintptr {
	return dynlib.Callback(func(address uintptr) {
		if found, ok := exports.LoadAndDelete(address); ok {
			e := found.(*export)
			e.Unpin()
			e.release()
		}
	})
})

// Export returns a struct that shares t's memory, as in Export[Versioned](t). It stays valid until its deleter has been
// called, from any thread. Memory that does not start at a multiple of 64 bytes, as that of a view may not, is copied.
func Export[M Managed](t *tensor.Tensor) (*M, error) { return newExport[M](t, readOnly, func() {}) }

// ExportHandle is [Export] for a handle that was kept from a finished step, and may be released meanwhile. It shares
// the memory of one that is on a CPU device, if that is aligned, and copies any other.
func ExportHandle[M Managed](ctx context.Context, h ops.Handle) (*M, error) {
	if _, onCPU := h.Device().(*cpu.Device); !onCPU || ctx == nil {
		t, err := h.Read(ctx)
		if err != nil {
			return nil, err
		}
		return newExport[M](t, isCopied, func() {})
	}
	var alias ops.Handle
	err := ops.Run(ctx, h.Device(), func(s *ops.Scope) error {
		alias = s.Keep(ops.Copy(s, h))
		return nil
	})
	if err != nil {
		return nil, err
	}
	t, err := step.Handle(alias).View(ctx)
	if err != nil {
		alias.Release()
		return nil, err
	}
	return newExport[M](t, readOnly, alias.Release)
}

func newExport[M Managed](t *tensor.Tensor, flags uint64, release func()) (*M, error) {
	_, err := tensor.From(t)
	if err == nil && deleter() == 0 {
		err = tensor.Errorf(tensor.Unimplemented, "DLPack works only on Linux and macOS, on amd64 and arm64")
	}
	if err != nil {
		release()
		return nil, err
	}
	// TensorFlow ends the process over data that is not aligned, and takes no byte offset.
	if t.Len() > 0 && uintptr(unsafe.Pointer(&t.Bytes()[0]))%memory.Alignment != 0 {
		defer release()
		aligned, err := clone.Tensor(t)
		if err != nil {
			return nil, err
		}
		t, flags, release = aligned, isCopied, func() {}
	}
	shape := t.Shape()
	described := dlTensor{
		deviceType: cpuDevice, rank: int32(len(shape)), dtype: dataTypes[t.DType()],
		shape: &foreign.Lengths(shape)[0], strides: &foreign.Lengths(rowMajor(shape))[0],
	}
	e, m := &export{tensor: t, release: release}, new(M)
	if t.Len() > 0 { // the data of an empty tensor is NULL
		described.data = unsafe.Pointer(&t.Bytes()[0])
		e.Pin(described.data)
	}
	e.Pin(described.shape)
	e.Pin(described.strides)
	e.Pin(m)
	switch m := any(m).(type) {
	case *Versioned:
		*m = Versioned{major: majorVersion, minor: minorVersion, deleter: deleter(), flags: flags, tensor: described}
	case *Legacy:
		*m = Legacy{tensor: described, deleter: deleter()}
	}
	exports.Store(uintptr(unsafe.Pointer(m)), e)
	return m, nil
}

func rowMajor(shape tensor.Shape) []int {
	strides, stride := make([]int, len(shape)), 1
	for axis, length := range slices.Backward(shape) {
		strides[axis], stride = stride, stride*max(length, 1)
	}
	return strides
}
