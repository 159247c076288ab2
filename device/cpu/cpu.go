// Package cpu provides the device that computes in host memory, on the calling goroutine.
//
// It runs the host kernel of every op. The inner loops are SIMD assembly on amd64 with AVX2 and FMA or with AVX-512, and
// on arm64; elsewhere, and under the purego build tag, they are plain Go. It compiles the graph of a traced function:
// it fuses elementwise ops and the ends of products, and plans the memory, which changes no result.
//
// A device starts no goroutine: put several in a parallel device to use several cores. A replica that is waiting for
// another then takes parts of that one's large kernels, which changes no result either.
package cpu

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// Kernels says which kernels this process uses: "avx512", "avx2", "neon" or "go".
func Kernels() string { return kernel.Name() }

// A Device keeps its buffers in a pool of host memory, outside Go's heap. What a buffer gives up is reused at once, for
// any size, or returned to the system. It is safe for concurrent use.
type Device struct {
	customdevice.Base
	native
	name   customdevice.Name
	pool   pool
	closed atomic.Bool
}

type native = driver.Native

// An Option configures a Device.
type Option func(*settings)

type settings Device // so that no option can be applied to one that is in use

// WithMemoryLimit sets the most bytes that the device may hold, in buffers and for reuse. An allocation past it is
// ResourceExhausted. The default is three quarters of the memory of the machine, of the container, or of what ulimit
// leaves the process.
func WithMemoryLimit(bytes int64) Option { return func(d *settings) { d.pool.limit = bytes } }

// WithName replaces the device's name.
func WithName(name customdevice.Name) Option { return func(d *settings) { d.name = name } }

func defaultLimit() int64 { return machine.Memory() / 4 * 3 }

// New returns the device CPU:index.
func New(index int, options ...Option) *Device {
	d := &Device{name: customdevice.LocalName("CPU", index)}
	d.native = driver.NewNative(d, driver.Shortcuts{Execute: d.executeBuiltIn, View: d.view})
	d.pool.limit = defaultLimit()
	option.Apply((*settings)(d), options)
	return d
}

// Devices returns CPU:0 to CPU:n-1, which split the default memory limit evenly.
func Devices(n int, options ...Option) []customdevice.Device {
	var devices []customdevice.Device
	for index := range n {
		devices = append(devices, New(index, append([]Option{WithMemoryLimit(defaultLimit() / int64(n))}, options...)...))
	}
	return devices
}

// MemoryStats describes a device's memory, in bytes. Each buffer is rounded up by at most a sixteenth, or to a multiple of 64.
type MemoryStats struct {
	InUse  int64 // by live buffers
	Pooled int64 // kept for reuse
	Limit  int64
}

// Memory returns the device's current use of memory.
func (d *Device) Memory() MemoryStats { return d.pool.stats() }

// A buffer is one reference to a block.
type buffer struct {
	owned.Tag[Device]
	typ    customdevice.Type
	block  *block
	tensor *tensor.Tensor
	self   [1]customdevice.Buffer // saves allocating the slice for a single result
}

func (b *buffer) Type() customdevice.Type { return b.typ }

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Upload implements [customdevice.Device].
func (d *Device) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	if d.closed.Load() {
		return nil, errClosed
	}
	if loan := memory.Borrow(t); loan != nil {
		return d.adopt(t, loan)
	}
	b, err := d.allocate(customdevice.TypeOf(t))
	if err != nil {
		return nil, err
	}
	copy(b.tensor.Bytes(), t.Bytes())
	return b, nil
}

func (d *Device) adopt(t *tensor.Tensor, loan *memory.Loan) (customdevice.Buffer, error) {
	block, err := d.pool.adopt(t.Bytes())
	if err != nil {
		loan.Release()
		return nil, err
	}
	block.loan, block.tensor = loan, t
	return d.newBuffer(block, customdevice.TypeOf(t)), nil
}

// Download implements [customdevice.Device].
func (d *Device) Download(_ context.Context, _ customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	own, err := d.own(b)
	if err != nil {
		return nil, err
	}
	data, err := memory.TryNew(len(own.tensor.Bytes()))
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the copy on the host: %w", err)
	}
	copy(data, own.tensor.Bytes())
	runtime.KeepAlive(d)
	return tensor.WrapBytes(own.typ.DType, own.typ.Shape(), data)
}

// view is Download without the copy.
func (d *Device) view(b customdevice.Buffer) *tensor.Tensor {
	own, err := d.own(b)
	if err != nil {
		return nil
	}
	return own.tensor
}

// Execute implements [customdevice.Device]. It declines ops that have no host kernel.
func (d *Device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	def, err := customdevice.LookupOp(op.Name)
	switch {
	case err != nil:
		return nil, err
	case def.View && len(operands) > 0 && len(op.Results) == 1:
		return d.share(operands[0], op.Results[0])
	case op.Name == customdevice.OpCall:
		return d.call(ctx, &site, &op, operands)
	case def.Kernel == nil || def.Foreign:
		return nil, customdevice.ErrDeclined
	}
	return d.compute(op.Results, operands, d.newBuffer, func(in, out []*tensor.Tensor) error {
		return def.Kernel(ctx, site, op.Attrs, in, out)
	})
}

// executeBuiltIn is Execute for an op whose record is at hand.
func (d *Device) executeBuiltIn(ctx context.Context, site *customdevice.Site, op *driver.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	switch {
	case op.Record.View && len(operands) > 0 && len(op.Results) == 1:
		return d.share(operands[0], op.Results[0])
	case op.Record.Kernel == nil:
		return nil, customdevice.ErrDeclined
	}
	return d.compute(op.Results, operands, d.residentBuffer, func(in, out []*tensor.Tensor) error {
		return op.Record.Kernel(ctx, driver.KernelSite(site), ir.Attrs(op.Attrs), in, out)
	})
}

// compute allocates the results, and has a kernel fill them.
func (d *Device) compute(types []customdevice.Type, operands []customdevice.Buffer, refer func(*block, customdevice.Type) *buffer, kernel func(in, out []*tensor.Tensor) error) ([]customdevice.Buffer, error) {
	var unreturned []customdevice.Buffer
	defer func() { d.freeAll(unreturned) }() // also when the kernel panics
	var tensors []*tensor.Tensor
	for i, t := range types {
		block, err := d.take(t)
		if err != nil {
			return nil, err
		}
		b := refer(block, t)
		if i == 0 {
			unreturned, tensors = b.self[:0], b.block.scratch[:0]
		}
		unreturned, tensors = append(unreturned, b), append(tensors, b.tensor)
	}
	for _, b := range operands {
		own, err := d.own(b)
		if err != nil {
			return nil, err
		}
		tensors = append(tensors, own.tensor)
	}
	count := len(types)
	err := kernel(tensors[count:], tensors[:count:count])
	if count > 0 {
		unreturned[0].(*buffer).block.scratch = [4]*tensor.Tensor{}
	}
	if err != nil {
		return nil, err
	}
	results := unreturned
	unreturned = nil
	return results, nil
}

// Free implements [customdevice.Device]. Freeing a buffer again does nothing.
func (d *Device) Free(b customdevice.Buffer) {
	own, ok := b.(*buffer)
	if !ok {
		return
	}
	owner := owned.Free(&own.Tag)
	if owner == nil {
		return
	}
	block := own.block
	own.block, own.tensor = nil, nil
	if block.references.Add(-1) == 0 {
		defer block.loan.Release()
		owner.pool.put(block)
	}
}

// Close returns the pooled memory to the system, and makes later calls fail. A buffer's memory follows when it is freed.
// That of a device which is dropped instead waits for the garbage collector.
func (d *Device) Close() error {
	d.closed.Store(true)
	d.pool.close()
	return nil
}

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the device is closed; make a new one")

func (d *Device) own(b customdevice.Buffer) (*buffer, error) {
	if d.closed.Load() {
		return nil, errClosed
	}
	return owned.By[*buffer](d, b)
}

func (d *Device) allocate(t customdevice.Type) (*buffer, error) {
	block, err := d.take(t)
	if err != nil {
		return nil, err
	}
	return d.newBuffer(block, t), nil
}

func (d *Device) newBuffer(block *block, t customdevice.Type) *buffer {
	b := &buffer{typ: t, block: block, tensor: block.tensor}
	owned.Claim(&b.Tag, d)
	return b
}

// residentBuffer is newBuffer with no garbage. The buffer lives in its block and comes back with it, so it is only for
// the library's own callers, which free a buffer once and then forget it.
func (d *Device) residentBuffer(block *block, t customdevice.Type) *buffer {
	b := &block.resident
	*b = buffer{typ: t, block: block, tensor: block.tensor}
	owned.Claim(&b.Tag, d)
	return b
}

// take returns a block whose tensor has the given type.
func (d *Device) take(t customdevice.Type) (*block, error) {
	size, err := t.Shape().Bytes(t.DType)
	if err != nil {
		return nil, err
	}
	if d.closed.Load() {
		return nil, errClosed
	}
	block, err := d.pool.get(size)
	if err != nil {
		return nil, err
	}
	// A block tends to be used for the same type again, and then so is its tensor.
	if !block.typ.Fits(t) {
		if block.tensor, err = tensor.WrapBytes(t.DType, t.Shape(), block.memory[:size]); err != nil {
			return nil, err
		}
		block.typ = t
	}
	return block, nil
}

func (d *Device) share(operand customdevice.Buffer, t customdevice.Type) ([]customdevice.Buffer, error) {
	source, err := d.own(operand)
	if err != nil {
		return nil, err
	}
	b := &buffer{typ: t, block: source.block, tensor: source.tensor}
	owned.Claim(&b.Tag, d)
	if !t.Fits(source.typ) {
		if b.tensor, err = tensor.WrapBytes(t.DType, t.Shape(), source.tensor.Bytes()); err != nil {
			return nil, err
		}
	}
	b.block.references.Add(1)
	return append(b.self[:0], b), nil
}
