// Package gpu is the device beneath packages opencl and cuda, which give it a backend.Driver.
//
// All lanes share one queue for kernels. None can hold up another for good, since no kernel waits for anything: replicas
// meet on the host. And memory can be used again as soon as its last kernel has been queued.
package gpu

import (
	"context"
	"errors"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// Settings are what the options of a device change.
type Settings struct {
	Name        customdevice.Name
	MemoryLimit *int64 // nil for the default
	Wide        bool   // see kernels.Hardware
}

// A Device is one GPU. It is safe for concurrent use.
type Device struct {
	native

	// These never change.
	name      customdevice.Name
	driver    backend.Driver
	compute   backend.Queue
	transfers backend.Queue // for collectives, while the other computes
	hardware  kernels.Hardware
	untouched backend.Memory // stands for the arrays that a kernel does not use
	closing   context.Context
	cancel    context.CancelFunc

	memory   pool
	staging  staging
	programs programs

	mu         sync.Mutex // guards the rest
	lanes      map[uint64]*lane
	checklists map[*customdevice.Step]*checklist
	closed     bool
	calls      sync.WaitGroup // those under way; none begins once the device is closed
}

type native = driver.Native

// maxPartialBytes is scratch memory enough that the launches for a long sum cost little.
const maxPartialBytes = 256 << 20

// New returns a device that owns the driver. It closes that if it fails.
func New(gpu backend.Driver, s Settings) (_ customdevice.Device, err error) {
	properties := gpu.Properties()
	limit := DefaultLimit(properties)
	if s.MemoryLimit != nil {
		limit = *s.MemoryLimit
	}
	d := &Device{name: s.Name, driver: gpu, lanes: map[uint64]*lane{}, checklists: map[*customdevice.Step]*checklist{}}
	d.native = driver.NewNative(d, driver.Shortcuts{Memory: d, Unite: d.unite, TimesCalls: true})
	d.memory.init(gpu, limit)
	d.staging.driver, d.programs.driver, d.programs.cache = gpu, gpu, cacheFolder()
	d.compute, err = gpu.NewQueue()
	if err == nil {
		d.transfers, err = gpu.NewQueue()
	}
	if err == nil {
		d.untouched, err = gpu.Allocate(minBlock)
	}
	if err != nil {
		return nil, errors.Join(err, gpu.Close())
	}
	d.hardware = kernels.Hardware{Units: properties.Units, PartialBytes: int(min(limit/16, maxPartialBytes)), Wide: s.Wide}
	d.hardware.Multiplier, _ = d.compute.(backend.Multiplier)
	d.closing, d.cancel = context.WithCancel(context.Background())
	return d, nil
}

// DefaultLimit leaves room for the driver's own use of a GPU.
func DefaultLimit(p backend.Properties) int64 { return p.Memory / 10 * 9 }

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Queues implements [customdevice.Queueing].
func (*Device) Queues() bool { return true }

// Kernels names the device's arithmetic, as cpu.Kernels does.
func (d *Device) Kernels() string {
	switch {
	case d.hardware.Multiplier != nil:
		return "cublas"
	case d.driver.Dialect() == backend.CUDA:
		return "cuda"
	}
	return "opencl"
}

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the device is closed; open it again")

// enter keeps the device open until the caller calls d.calls.Done.
func (d *Device) enter() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errClosed
	}
	d.calls.Add(1)
	return nil
}

// A buffer is one reference to an allocation.
type buffer struct {
	owned.Tag[Device]
	typ    customdevice.Type
	memory backend.Memory // 0 if it is empty
}

func (b *buffer) Type() customdevice.Type { return b.typ }

// refer returns a new reference to memory.
func (d *Device) refer(memory backend.Memory, t customdevice.Type) customdevice.Buffer {
	d.memory.retain(memory)
	b := &buffer{typ: t, memory: memory}
	owned.Claim(&b.Tag, d)
	return b
}

func (d *Device) referToAll(arrays []kernels.Array, types []customdevice.Type) []customdevice.Buffer {
	buffers := make([]customdevice.Buffer, len(arrays))
	for i, a := range arrays {
		buffers[i] = d.refer(a.Memory, types[i])
	}
	return buffers
}

func arrayOf(memory backend.Memory, t customdevice.Type) kernels.Array {
	return kernels.Array{Memory: memory, DType: t.DType, Shape: t.Shape()}
}

func (d *Device) open(buffers ...customdevice.Buffer) ([]kernels.Array, error) {
	arrays := make([]kernels.Array, len(buffers))
	for i, b := range buffers {
		own, err := owned.By[*buffer](d, b)
		if err != nil {
			return nil, err
		}
		arrays[i] = arrayOf(own.memory, own.typ)
	}
	return arrays, nil
}

// allocate returns an array for each type, for the caller to release.
func (d *Device) allocate(types ...customdevice.Type) (arrays []kernels.Array, _ error) {
	for _, t := range types {
		memory, err := d.memory.take(arrayOf(0, t).Size())
		if err != nil {
			d.release(arrays)
			return nil, err
		}
		arrays = append(arrays, arrayOf(memory, t))
	}
	return arrays, nil
}

func (d *Device) release(arrays []kernels.Array) {
	for _, a := range arrays {
		d.memory.release(a.Memory)
	}
}

// Execute implements [customdevice.Device]. It declines registered ops, and graphs that have any.
func (d *Device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if op.Name == customdevice.OpCall {
		results, err := d.call(ctx, &op, compile.Target{Members: compile.MembersOf(0)}, []driver.Call{{Site: &site, Operands: operands}})
		if err != nil {
			return nil, err
		}
		return results[0], nil
	}
	record := catalog.Of(op.Name)
	if !runs(record) {
		return nil, customdevice.ErrDeclined
	}
	l, err := d.begin(ctx, &site, op.Name)
	if err != nil {
		return nil, err
	}
	defer d.calls.Done()
	in, err := d.open(operands...)
	if err != nil {
		return nil, err
	}
	if driver.PassesOn(record, &site, operands, op.Results) {
		return d.referToAll(in, op.Results), nil
	}
	if record.View {
		if len(in) == 0 || len(op.Results) != 1 || arrayOf(0, op.Results[0]).Size() != in[0].Size() {
			return nil, invalid.Argument("a view needs an operand, and one result of its size")
		}
		return d.referToAll(in[:1], op.Results), nil
	}
	out, err := d.allocate(op.Results...)
	if err != nil {
		return nil, err
	}
	defer d.release(out)
	if record.Collective {
		err = l.collective(ctx, record, ir.Attrs(op.Attrs), in, out)
	} else {
		err = l.issue(func(k *kernels.Launcher) { k.Op(record, ir.Attrs(op.Attrs), in, out) })
	}
	if err != nil {
		return nil, err
	}
	return d.referToAll(out, op.Results), nil
}

// runs reports whether the device takes an op.
func runs(record *catalog.Op) bool {
	return record.View || record.Collective || kernels.Computes(record)
}

// Free implements [customdevice.Device]. Freeing a buffer again does nothing.
func (d *Device) Free(b customdevice.Buffer) {
	if own, ok := b.(*buffer); ok {
		if owner := owned.Free(&own.Tag); owner != nil {
			owner.memory.release(own.memory)
		}
	}
}

// Close waits for the work that is queued, and frees all of the device's memory, that of live buffers too.
func (d *Device) Close() error {
	d.mu.Lock()
	wasClosed := d.closed
	d.closed = true
	d.mu.Unlock()
	if wasClosed {
		return nil
	}
	d.cancel()
	d.calls.Wait()
	err := drain(d.compute)
	d.staging.close()
	d.memory.close()
	d.driver.Free(d.untouched)
	return errors.Join(err, d.driver.Close())
}

// drain waits for the work in a queue.
func drain(q backend.Queue) error {
	event, err := q.Mark()
	if err != nil {
		return err
	}
	return event.Wait()
}
