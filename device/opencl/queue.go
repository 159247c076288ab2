package opencl

import (
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
)

// A kernel holds its arguments from when they are set until it is queued.
type kernel struct {
	mu     sync.Mutex // held for that long
	handle uintptr
}

// A queue implements [backend.Queue].
type queue struct {
	cl     *library
	handle uintptr
}

func (q queue) Launch(loaded backend.Kernel, groups, threads int, arrays []backend.Memory, numbers []byte) error {
	const doing = "launching a kernel"
	k := loaded.(*kernel)
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range arrays {
		if err := check(doing, dynlib.Call(q.cl.SetKernelArg, k.handle, uintptr(i), unsafe.Sizeof(arrays[i]), uintptr(unsafe.Pointer(&arrays[i])))); err != nil {
			return err
		}
	}
	if err := check(doing, dynlib.Call(q.cl.SetKernelArg, k.handle, uintptr(len(arrays)), uintptr(len(numbers)), uintptr(unsafe.Pointer(&numbers[0])))); err != nil {
		return err
	}
	sizes := [...]uintptr{uintptr(groups * threads), uintptr(threads)}
	return check(doing, dynlib.Call(q.cl.EnqueueNDRangeKernel, q.handle, k.handle, 1, 0,
		uintptr(unsafe.Pointer(&sizes[0])), uintptr(unsafe.Pointer(&sizes[1])), 0, 0, 0))
}

func (q queue) Write(dst backend.Memory, offset int, src []byte) error {
	return check("copying to the device", q.copy(q.cl.EnqueueWriteBuffer, dst, offset, src))
}

func (q queue) Read(dst []byte, src backend.Memory, offset int) error {
	return check("copying from the device", q.copy(q.cl.EnqueueReadBuffer, src, offset, dst))
}

func (q queue) copy(enqueue uintptr, memory backend.Memory, offset int, pinned []byte) uintptr {
	return dynlib.Call(enqueue, q.handle, uintptr(memory), 0, uintptr(offset), uintptr(len(pinned)), uintptr(unsafe.Pointer(&pinned[0])), 0, 0, 0)
}

func (q queue) Mark() (backend.Event, error) {
	var marker uintptr
	if err := check("marking a queue", dynlib.Call(q.cl.EnqueueMarkerWithWaitList, q.handle, 0, 0, uintptr(unsafe.Pointer(&marker)))); err != nil {
		return nil, err
	}
	if err := check("starting a queue", dynlib.Call(q.cl.Flush, q.handle)); err != nil {
		dynlib.Call(q.cl.ReleaseEvent, marker)
		return nil, err
	}
	return event{q.cl, marker}, nil
}

// An event implements [backend.Event].
type event struct {
	cl     *library
	handle uintptr
}

func (e event) Wait() error {
	defer dynlib.Call(e.cl.ReleaseEvent, e.handle)
	return check("running its queue", dynlib.Call(e.cl.WaitForEvents, 1, uintptr(unsafe.Pointer(&e.handle))))
}
