package cuda

import (
	"cmp"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

// A driver implements [backend.Driver].
type driver struct {
	cu         *libcuda
	context    *primaryContext
	properties backend.Properties
	compiler   *compiler
	cublas     *cublas // nil if the products are our kernels

	mu         sync.Mutex // guards what follows, and is never held during a call of C
	queues     []*queue   // only appended to
	modules    []uintptr
	unreported error // the first failure of a method that returns none, for Close
}

// A kernel is a CUfunction.
type kernel uintptr

// openDriver opens the GPU at an index of [list].
func openDriver(index int, precision Precision) (backend.Driver, error) {
	defer dynlib.KeepSignals()()
	cu, err := loadCUDA()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= cu.gpus {
		return nil, tensor.Errorf(tensor.NotFound, "CUDA has no GPU %d; choose one from 0 to %d, or check CUDA_VISIBLE_DEVICES", index, cu.gpus-1)
	}
	h, err := cu.hardware(index)
	if err != nil {
		return nil, err
	}
	d := &driver{cu: cu, properties: h.properties}
	d.compiler, err = newCompiler(cu, h)
	if err != nil {
		return nil, err
	}
	if precision != ownProducts {
		d.cublas, err = loadCuBLAS(h.release, precision)
		if err != nil {
			return nil, err
		}
	}
	d.context, err = cu.retain(h.device) // last, so that a failure leaves nothing to release
	if err != nil {
		return nil, err
	}
	return d, nil
}

func (d *driver) Properties() backend.Properties { return d.properties }

func (d *driver) Dialect() backend.Dialect { return backend.CUDA }

func (d *driver) Toolchain() string { return d.compiler.toolchain() }

func (d *driver) Compile(source string) ([]byte, error) { return d.compiler.compile(source) }

func (d *driver) Load(binary []byte) (backend.Kernel, error) {
	defer dynlib.KeepSignals()() // the driver has a compiler too, for PTX

	// libcuda takes no length. The copy is aligned for a cubin, and ends with a zero for PTX.
	image := make([]uint64, len(binary)/8+1)
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&image[0])), len(binary)), binary)

	var module, entry uintptr
	err := d.context.do(func() error {
		if err := d.cu.ModuleLoadData.call(uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&image[0]))); err != nil {
			return err
		}
		err := d.cu.ModuleGetFunction.call(uintptr(unsafe.Pointer(&entry)), module, uintptr(unsafe.Pointer(dynlib.CString(backend.Entry))))
		if err != nil {
			d.cu.ModuleUnload.result(module)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.modules = append(d.modules, module)
	return kernel(entry), nil
}

// note keeps the first failure for Close.
func (d *driver) note(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unreported = cmp.Or(d.unreported, err)
}

// drain waits for the work that is in the queues now. The context must be current.
func (d *driver) drain() {
	d.mu.Lock()
	queues := d.queues
	d.mu.Unlock()
	for _, q := range queues {
		d.note(d.cu.StreamSynchronize.call(q.stream))
	}
}

// Close releases all that it can, and returns the first failure.
func (d *driver) Close() error {
	d.note(d.context.do(func() error {
		d.drain()
		for _, q := range d.queues {
			d.note(q.destroy())
		}
		for _, module := range d.modules {
			d.note(d.cu.ModuleUnload.call(module))
		}
		return nil
	}))
	d.note(d.context.release())
	return d.unreported
}
