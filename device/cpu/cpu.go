// Package cpu provides the device that computes in host memory.
//
// It runs the host kernel of every op. The inner loops are SIMD assembly on amd64 with AVX2, FMA and BMI1 or with AVX-512
// (F, DQ and BW), and on arm64; elsewhere, and under the purego build tag, they are plain Go. It compiles the graph of a
// traced function: it fuses elementwise ops and the ends of products, and plans the memory, which changes no result.
//
// An op runs on the calling goroutine, and a large one on idle cores too. The goroutines that help end with their step.
// The CPU devices that a parallel device holds unwrapped store and compute each mirrored value once. Neither changes a result.
package cpu

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// Kernels says which kernels this process uses: "avx512", "avx2", "neon" or "go".
func Kernels() string { return kernel.Name() }

// A Device keeps its buffers in a pool of host memory, outside Go's heap. What a buffer gives up is reused at once, for
// any size, or returned to the system. It is safe for concurrent use.
type Device struct {
	customdevice.Base
	native
	name    customdevice.Name
	threads int // or 0 for no limit
	account account
	pool    pool
	alone   union
	closed  atomic.Bool
}

type native = driver.Native

// An Option configures a Device.
type Option func(*settings)

type settings Device // so that no option can be applied to one that is in use

// WithMemoryLimit sets the most bytes that the device may hold, in buffers and for reuse. An allocation past it is
// ResourceExhausted. The default is three quarters of the memory of the machine, of the container, or of what ulimit
// leaves the process. Devices that share a buffer each count an equal part of it.
func WithMemoryLimit(bytes int64) Option { return func(d *settings) { d.account.limit = bytes } }

// WithThreads limits how many cores the device's kernels use at a time in each step. With 1, they run on the calling
// goroutine. By default, or with 0 or less, they use all idle cores: up to GOMAXPROCS, or up to the process's share of
// a machine that has other ranks or workers of the job.
//
// The unwrapped devices of a parallel device work together, and if each has a limit they share the sum of their limits.
// Work on the host, such as drawing initial weights, is limited only by GOMAXPROCS.
func WithThreads(threads int) Option { return func(d *settings) { d.threads = max(threads, 0) } }

// WithName replaces the device's name.
func WithName(name customdevice.Name) Option { return func(d *settings) { d.name = name } }

func defaultLimit() int64 { return machine.Memory() / 4 * 3 }

// New returns the device CPU:index.
func New(index int, options ...Option) *Device {
	d := &Device{name: customdevice.LocalName("CPU", index)}
	d.native = driver.NewNative(d, driver.Shortcuts{Execute: d.executeBuiltIn, View: d.view, Memory: hostMemory{}, Unite: unite})
	d.account.limit = defaultLimit()
	option.Apply((*settings)(d), options)
	d.pool.payers, d.pool.limit = []*account{&d.account}, d.account.limit
	d.account.join(&d.pool)
	d.alone = union{members: []*Device{d}, replicas: compile.MembersOf(0), pool: &d.pool, threads: d.threads}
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
// Memory that several devices share counts for each in equal parts.
type MemoryStats struct {
	InUse  int64 // by live buffers
	Pooled int64 // kept for reuse: free memory, and packed copies of weights
	Limit  int64
}

// Memory returns the device's current use of memory.
func (d *Device) Memory() MemoryStats { return d.account.stats() }

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Upload implements [customdevice.Device].
func (d *Device) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	if d.closed.Load() {
		return nil, errClosed
	}
	b, err := d.pool.hold(t)
	if err != nil {
		return nil, err
	}
	return d.newBuffer(b, customdevice.TypeOf(t)), nil
}

// Download implements [customdevice.Device].
func (d *Device) Download(ctx context.Context, _ customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	c, err := d.open(ctx, b)
	if err != nil {
		return nil, err
	}
	data, err := memory.TryNew(len(c.tensor.Bytes()))
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the copy on the host: %w", err)
	}
	copy(data, c.tensor.Bytes())
	runtime.KeepAlive(c.block)
	return tensor.WrapBytes(b.Type().DType, b.Type().Shape(), data)
}

// view is Download without the copy.
func (d *Device) view(b customdevice.Buffer) *tensor.Tensor {
	var team cores.Team // for an update that is pending
	defer team.End()
	c, _ := d.open(cores.WithTeam(context.Background(), &team), b) // Download says why it cannot
	return c.tensor
}

// Execute implements [customdevice.Device]. It declines ops that have no host kernel.
func (d *Device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	def, err := customdevice.LookupOp(op.Name)
	switch {
	case err != nil:
		return nil, err
	case def.View && len(operands) > 0 && len(op.Results) == 1:
		return d.share(ctx, operands[0], op.Results[0])
	case def.Collective && driver.PassesOn(catalog.Of(op.Name), &site, operands, op.Results):
		return d.shareEach(ctx, operands, op.Results)
	case op.Name == customdevice.OpCall:
		return d.call(ctx, site, op, operands)
	case putsRowsLater(catalog.Of(op.Name), operands, op.Results):
		return d.promiseRows(ctx, operands, op.Results[0])
	case def.Kernel == nil || def.Foreign:
		return nil, customdevice.ErrDeclined
	}
	return d.compute(ctx, op.Results, operands, d.newBuffer, func(ctx context.Context, in, out []*tensor.Tensor) error {
		return def.Kernel(ctx, site, op.Attrs, in, out)
	})
}

func (d *Device) call(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	results, err := d.alone.call(ctx, &op, []driver.Call{{Site: &site, Operands: operands}}, false)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// executeBuiltIn is Execute for an op whose record is at hand.
func (d *Device) executeBuiltIn(ctx context.Context, site *customdevice.Site, op *driver.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	switch {
	case op.Record.View && len(operands) > 0 && len(op.Results) == 1:
		return d.share(ctx, operands[0], op.Results[0])
	case op.Record.Collective && driver.PassesOn(op.Record, site, operands, op.Results):
		return d.shareEach(ctx, operands, op.Results)
	case putsRowsLater(op.Record, operands, op.Results):
		return d.promiseRows(ctx, operands, op.Results[0])
	case op.Record.Kernel == nil:
		return nil, customdevice.ErrDeclined
	}
	return d.compute(ctx, op.Results, operands, d.residentBuffer, func(ctx context.Context, in, out []*tensor.Tensor) error {
		if op.Record.Transposes != nil {
			return d.multiply(ctx, site, op, operands, in, out)
		}
		return op.Record.Kernel(ctx, driver.KernelSite(site), ir.Attrs(op.Attrs), in, out)
	})
}

// multiply is the kernel of a product of matrices, which may find the right one packed.
func (d *Device) multiply(ctx context.Context, site *customdevice.Site, op *driver.Op, operands []customdevice.Buffer, in, out []*tensor.Tensor) error {
	weight, err := d.open(ctx, operands[1])
	if err != nil {
		return err
	}
	left, right := op.Record.Transposes(ir.Attrs(op.Attrs))
	factors := []kernel.Factor{kernel.FactorOf(kernel.ViewOf(in[0]), left), kernel.FactorOf(kernel.ViewOf(in[1]), right)}
	return multiply(ctx, site, out, factors, weight.block, kernel.Epilogue{})
}

// compute allocates the results, and has a kernel fill them.
func (d *Device) compute(
	ctx context.Context, types []customdevice.Type, operands []customdevice.Buffer,
	refer func(*block, customdevice.Type) *buffer, kernel func(ctx context.Context, in, out []*tensor.Tensor) error,
) ([]customdevice.Buffer, error) {
	ctx, err := d.alone.begin(ctx)
	if err != nil {
		return nil, err
	}
	var unreturned []customdevice.Buffer
	defer func() { d.freeAll(unreturned) }() // also when the kernel panics
	var tensors []*tensor.Tensor
	for i, t := range types {
		block, err := d.pool.take(t)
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
		c, err := d.open(ctx, b)
		if err != nil {
			return nil, err
		}
		tensors = append(tensors, c.tensor)
	}
	count := len(types)
	err = kernel(ctx, tensors[count:], tensors[:count:count])
	runtime.KeepAlive(operands) // which keep their memory mapped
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

// Close returns the pooled memory to the system, and makes later calls fail. A buffer's memory follows when it is freed, by
// all devices that share it. That of a device which is dropped instead waits for the garbage collector.
func (d *Device) Close() error {
	d.closed.Store(true)
	for _, p := range d.account.allPools() {
		p.close()
	}
	return nil
}

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the device is closed; make a new one")
