package opencl

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

// buildOptions leave out all that would let a compiler round otherwise than the CPU does. The source forbids contraction.
const buildOptions = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt -w"

// A driver implements [backend.Driver].
type driver struct {
	// These never change.
	cl *library
	hardware
	properties backend.Properties
	options    string // of the compiler
	toolchain  string
	context    uintptr
	chores     uintptr // the queue that allocates and maps memory

	mu      sync.Mutex // guards the rest
	queues  []uintptr
	kernels []*kernel
	pinned  map[*byte]uintptr // the buffer that each is a mapping of
}

// openDriver opens the device at an index of list.
func openDriver(index int) (backend.Driver, error) {
	cl, found, err := find()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= len(found) {
		return nil, tensor.Errorf(tensor.NotFound, "OpenCL has no device %d; choose one from 0 to %d", index, len(found)-1)
	}
	defer dynlib.KeepSignals()()
	d := &driver{cl: cl, hardware: found[index], properties: cl.properties(found[index]), pinned: map[*byte]uintptr{}}
	d.options = buildOptions
	if d.merit == processor {
		d.options += " -D ON_PROCESSOR"
	}
	d.toolchain = fmt.Sprintln(text(cl.GetPlatformInfo, d.platform, platformVersion), d.properties.Model,
		text(cl.GetDeviceInfo, d.device, driverVersion), d.options)
	var result int32
	properties := [...]uintptr{contextPlatform, d.platform, 0}
	d.context = dynlib.Call(cl.CreateContext, uintptr(unsafe.Pointer(&properties)), 1, uintptr(unsafe.Pointer(&d.device)), 0, 0, uintptr(unsafe.Pointer(&result)))
	if err := check("making a context", result); err != nil {
		return nil, err
	}
	d.chores, err = d.newQueue()
	if err != nil {
		dynlib.Call(cl.ReleaseContext, d.context)
		return nil, err
	}
	return d, nil
}

func (d *driver) Properties() backend.Properties { return d.properties }
func (d *driver) Dialect() backend.Dialect       { return backend.OpenCL }
func (d *driver) Toolchain() string              { return d.toolchain }

func (d *driver) Compile(source string) ([]byte, error) {
	defer dynlib.KeepSignals()()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	var result int32
	chars := dynlib.CString(source)
	pinner.Pin(chars)
	program := dynlib.Call(d.cl.CreateProgramWithSource, d.context, 1, uintptr(unsafe.Pointer(&chars)), 0, uintptr(unsafe.Pointer(&result)))
	if err := check("taking a kernel's source", result); err != nil {
		return nil, err
	}
	defer dynlib.Call(d.cl.ReleaseProgram, program)
	if err := d.build(program); err != nil {
		return nil, err
	}
	binary := make([]byte, max(number(d.cl.GetProgramInfo, program, programBinarySizes), 1))
	start := &binary[0]
	pinner.Pin(start)
	return binary, check("handing out a binary",
		dynlib.Call(d.cl.GetProgramInfo, program, programBinaries, unsafe.Sizeof(start), uintptr(unsafe.Pointer(&start)), 0))
}

func (d *driver) build(program uintptr) error {
	err := check("compiling", dynlib.Call(d.cl.BuildProgram, program, 1, uintptr(unsafe.Pointer(&d.device)),
		uintptr(unsafe.Pointer(dynlib.CString(d.options))), 0, 0))
	if err == nil {
		return nil
	}
	var size uintptr
	dynlib.Call(d.cl.GetProgramBuildInfo, program, d.device, programBuildLog, 0, 0, uintptr(unsafe.Pointer(&size)))
	log := make([]byte, size+1)
	dynlib.Call(d.cl.GetProgramBuildInfo, program, d.device, programBuildLog, size, uintptr(unsafe.Pointer(&log[0])), 0)
	return fmt.Errorf("%w; the compiler says:\n%s", err, fromC(log))
}

func (d *driver) Load(binary []byte) (backend.Kernel, error) {
	defer dynlib.KeepSignals()()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	var result int32
	start, size := &binary[0], uintptr(len(binary))
	pinner.Pin(start)
	program := dynlib.Call(d.cl.CreateProgramWithBinary, d.context, 1, uintptr(unsafe.Pointer(&d.device)),
		uintptr(unsafe.Pointer(&size)), uintptr(unsafe.Pointer(&start)), 0, uintptr(unsafe.Pointer(&result)))
	if err := check("taking a binary", result); err != nil {
		return nil, err
	}
	defer dynlib.Call(d.cl.ReleaseProgram, program) // the kernel holds it
	if err := d.build(program); err != nil {
		return nil, err
	}
	k := &kernel{handle: dynlib.Call(d.cl.CreateKernel, program, uintptr(unsafe.Pointer(dynlib.CString(backend.Entry))), uintptr(unsafe.Pointer(&result)))}
	if err := check("loading a kernel", result); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels = append(d.kernels, k)
	return k, nil
}

// checkMemory is check for a call that takes memory, where some drivers report a lack of it as one of resources.
func checkMemory[Result int32 | uintptr](size int, result Result) error {
	if int32(result) == 0 {
		return nil
	}
	code := int32(result)
	if code == outOfResources {
		code = memObjectAllocationFailure
	}
	return check(fmt.Sprintf("allocating %d bytes", size), code)
}

func (d *driver) newBuffer(flags uintptr, size int) (uintptr, error) {
	var result int32
	buffer := dynlib.Call(d.cl.CreateBuffer, d.context, flags, uintptr(size), 0, uintptr(unsafe.Pointer(&result)))
	return buffer, checkMemory(size, result)
}

// Allocate writes to the buffer. Drivers put off allocating until then, and a kernel that found no memory would spoil its queue.
func (d *driver) Allocate(size int) (backend.Memory, error) {
	buffer, err := d.newBuffer(memReadWrite, size)
	if err != nil {
		return 0, err
	}
	var zero byte
	var written uintptr
	err = checkMemory(size, dynlib.Call(d.cl.EnqueueFillBuffer, d.chores, buffer, uintptr(unsafe.Pointer(&zero)), 1, 0, 1, 0, 0, uintptr(unsafe.Pointer(&written))))
	if err == nil && (event{d.cl, written}).Wait() != nil {
		err = checkMemory(size, int32(memObjectAllocationFailure))
	}
	if err != nil {
		d.Free(backend.Memory(buffer))
		return 0, err
	}
	return backend.Memory(buffer), nil
}

// Free need not wait, since OpenCL keeps a buffer for as long as queued work uses it.
func (d *driver) Free(memory backend.Memory) { dynlib.Call(d.cl.ReleaseMemObject, uintptr(memory)) }

// Pin maps a buffer that lies on the host, which is how drivers offer page-locked memory.
func (d *driver) Pin(size int) ([]byte, error) {
	buffer, err := d.newBuffer(memReadWrite|memAllocHostPtr, size)
	if err != nil {
		return nil, err
	}
	var result int32
	address := dynlib.Call(d.cl.EnqueueMapBuffer, d.chores, buffer, 1, mapRead|mapWrite, 0, uintptr(size), 0, 0, 0, uintptr(unsafe.Pointer(&result)))
	if err := checkMemory(size, result); err != nil {
		d.Free(backend.Memory(buffer))
		return nil, err
	}
	pinned := unsafe.Slice((*byte)(dynlib.Pointer(address)), size)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pinned[&pinned[0]] = buffer
	return pinned, nil
}

func (d *driver) Unpin(pinned []byte) {
	d.mu.Lock()
	buffer := d.pinned[&pinned[0]]
	delete(d.pinned, &pinned[0])
	d.mu.Unlock()
	dynlib.Call(d.cl.EnqueueUnmapMemObject, d.chores, buffer, uintptr(unsafe.Pointer(&pinned[0])), 0, 0, 0)
	dynlib.Call(d.cl.Finish, d.chores)
	d.Free(backend.Memory(buffer))
}

func (d *driver) NewQueue() (backend.Queue, error) {
	handle, err := d.newQueue()
	if err != nil {
		return nil, err
	}
	return queue{d.cl, handle}, nil
}

func (d *driver) newQueue() (uintptr, error) {
	var result int32
	handle := dynlib.Call(d.cl.CreateCommandQueue, d.context, d.device, 0, uintptr(unsafe.Pointer(&result)))
	if err := check("making a queue", result); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, handle)
	return handle, nil
}

func (d *driver) Close() (err error) {
	for _, handle := range d.queues {
		finishErr := check("finishing a queue", dynlib.Call(d.cl.Finish, handle))
		err = cmp.Or(err, finishErr)
		dynlib.Call(d.cl.ReleaseCommandQueue, handle)
	}
	for _, k := range d.kernels {
		dynlib.Call(d.cl.ReleaseKernel, k.handle)
	}
	dynlib.Call(d.cl.ReleaseContext, d.context)
	return err
}
