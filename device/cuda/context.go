package cuda

import (
	"runtime"
	"unsafe"
)

// A primaryContext is a reference to the context that all of a process's users of one GPU share. We change none of its
// settings.
type primaryContext struct {
	cu     *libcuda
	device int32
	handle uintptr
}

func (cu *libcuda) retain(device int32) (*primaryContext, error) {
	var handle uintptr
	if err := cu.DevicePrimaryCtxRetain.call(uintptr(unsafe.Pointer(&handle)), uintptr(device)); err != nil {
		return nil, err
	}
	return &primaryContext{cu, device, handle}, nil
}

func (c *primaryContext) release() error { return c.cu.DevicePrimaryCtxRelease.call(uintptr(c.device)) }

// do runs f with the context current. That is a state of the thread, so the goroutine stays on it, and leaves it as it
// was for other users of CUDA.
func (c *primaryContext) do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := c.cu.CtxPushCurrent.call(c.handle); err != nil {
		return err
	}
	defer c.pop()
	return f()
}

// pop fails only if the context is broken, which the next call reports.
func (c *primaryContext) pop() {
	var popped uintptr
	c.cu.CtxPopCurrent.result(uintptr(unsafe.Pointer(&popped)))
}
