package parallel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A Device runs each op on all of its components. It is safe for concurrent use: each step has its own queues,
// so one that blocks or fails leaves the others alone.
type Device struct {
	name         customdevice.Name
	devices      []customdevice.Device
	components   []component
	replicas     int
	spread       *spread            // if it is one
	meetingPlace facts.MeetingPlace // if some leaf has one
	queueOptions []customdevice.AsyncOption
	groupOptions []collective.Option
	latest       atomic.Pointer[fanOut] // spares most calls the lookup

	mu     sync.Mutex
	active map[uint64]*fanOut // by the caller's lane
}

// A component holds the replicas from start up to stop.
type component struct {
	*customdevice.Async
	start, stop int
	nested      bool
}

// An Option configures a Device.
type Option func(*settings)

type settings Device // so that no option can be applied to one that is in use

// WithName replaces the device's name, which is PARALLEL:0.
func WithName(name customdevice.Name) Option { return func(d *settings) { d.name = name } }

// WithQueues configures the components' queues.
func WithQueues(options ...customdevice.AsyncOption) Option {
	return func(d *settings) { d.queueOptions = append(d.queueOptions, options...) }
}

// WithCollectives configures the group in which the replicas meet, if this device is not inside another.
func WithCollectives(options ...collective.Option) Option {
	return func(d *settings) { d.groupOptions = append(d.groupOptions, options...) }
}

// New returns a parallel device over the given ones. A device may be listed more than once. The parallel device
// owns them from then on: closing it closes them.
func New(devices []customdevice.Device, options ...Option) (*Device, error) {
	if len(devices) == 0 {
		return nil, invalid.Argument("a parallel device needs at least one device; try cpu.Devices(2)")
	}
	d := &Device{name: customdevice.LocalName("PARALLEL", 0), devices: slices.Clone(devices), active: map[uint64]*fanOut{}}
	option.Apply((*settings)(d), options)
	for i, device := range devices {
		queued, err := customdevice.NewAsync(device, d.queueOptions...)
		if err != nil {
			return nil, fmt.Errorf("component %d: %w", i, err)
		}
		if _, ok := customdevice.Find[facts.Spread](device); ok {
			return nil, invalid.Argument("component %d spans processes, and so must be the outermost parallel device; give all the devices to parallel.Join", i)
		}
		_, nested := customdevice.Find[customdevice.Topology](device)
		start := d.replicas
		d.replicas += customdevice.Replicas(device)
		d.components = append(d.components, component{queued, start, d.replicas, nested})
	}
	for _, leaf := range customdevice.Leaves(d) {
		if place, ok := customdevice.Find[facts.MeetingPlace](leaf); ok {
			d.meetingPlace = place
		}
	}
	if _, err := collective.NewGroup(d.replicas, d.groupOptions...); err != nil {
		return nil, err
	}
	return d, nil
}

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Components implements [customdevice.Topology].
func (d *Device) Components() []customdevice.Device { return d.devices }

// Queues implements [customdevice.Queueing].
func (*Device) Queues() bool { return true }

// A Tensor is a parallel device's buffer: one buffer for each component. Programs use it through an ops.Handle.
type Tensor struct {
	owner *Device
	typ   customdevice.Type
	parts []customdevice.Buffer
	self  [1]customdevice.Buffer // saves allocating the slice for a single result
}

// Type implements [customdevice.Buffer].
func (t *Tensor) Type() customdevice.Type { return t.typ }

func (f *fanOut) newTensors(types []customdevice.Type) (results []customdevice.Buffer) {
	for i, typ := range types {
		t := &f.tensors.Take(1)[0]
		t.owner, t.typ, t.parts = f.device, typ, f.parts.Take(len(f.sites))[:0]
		if i == 0 {
			results = t.self[:0]
		}
		results = append(results, t)
	}
	return results
}

func (d *Device) own(b customdevice.Buffer) (*Tensor, error) {
	if t, ok := b.(*Tensor); ok && t.owner == d {
		return t, nil
	}
	return nil, invalid.Argument("the buffer belongs to another device; replicate, shard or pack it")
}

// Upload implements [customdevice.Device]. The result is mirrored.
func (d *Device) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	results, err := d.onEach(&site, "", []customdevice.Type{customdevice.TypeOf(t)}, func(_ *fanOut, i int, site *customdevice.Site) ([]customdevice.Buffer, error) {
		return d.components[i].upload(ctx, *site, t)
	})
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// Download implements [customdevice.Device], for a value that is mirrored or has one replica. It waits for every
// component, so that it never gives a value from a step that has failed.
func (d *Device) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	t, err := d.own(b)
	if err != nil {
		return nil, err
	}
	if t.typ.Kind == customdevice.PerDevice && d.replicas > 1 {
		return nil, invalid.Argument("the value is per-device; unpack or gather it")
	}
	f, err := d.settled(ctx, &site)
	if err != nil {
		return nil, err
	}
	return d.components[0].Download(ctx, *f.site(0, &site), t.parts[0])
}

// Execute implements [customdevice.Device].
func (d *Device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	switch op.Name {
	case customdevice.OpPack, customdevice.OpShard, customdevice.OpTransfer:
		return d.distribute(ctx, &site, op, operands)
	case customdevice.OpUnpack:
		return d.unpack(ctx, &site, op, operands)
	case customdevice.OpUnwrap:
		return nil, customdevice.ErrDeclined
	}
	for _, b := range operands {
		if _, err := d.own(b); err != nil {
			return nil, err
		}
	}
	differs := op.Name == customdevice.OpCall || slices.ContainsFunc(op.Results, customdevice.Type.Ragged)
	return d.onEach(&site, op.Name, op.Results, func(f *fanOut, i int, site *customdevice.Site) ([]customdevice.Buffer, error) {
		parts := f.operands[:0]
		for _, b := range operands {
			parts = append(parts, b.(*Tensor).parts[i])
		}
		c := &d.components[i]
		if f.operands = parts; differs {
			return c.Execute(ctx, *site, op.Part(c.start, c.stop), parts)
		}
		return c.Execute(ctx, *site, op, parts)
	})
}

// onEach makes one call on every component, and joins their results into tensors of the given types.
func (d *Device) onEach(site *customdevice.Site, op string, types []customdevice.Type,
	call func(f *fanOut, component int, site *customdevice.Site) ([]customdevice.Buffer, error),
) ([]customdevice.Buffer, error) {
	f, err := d.fanOutFor(site)
	if err != nil {
		return nil, err
	}
	if d.spread != nil {
		d.spread.place(site, op)
	}
	if err := f.regroup(site); err != nil {
		return nil, err
	}
	results := f.newTensors(types)
	for i := range d.components {
		parts, err := call(f, i, f.site(i, site))
		if err != nil {
			site.Step.Fail(err) // the components before this one may be waiting for it
			for _, b := range results {
				d.Free(b)
			}
			return nil, err
		}
		for j, part := range parts {
			t := results[j].(*Tensor)
			t.parts = append(t.parts, part)
		}
	}
	return results, nil
}

// Wait implements [customdevice.Device]. It returns the failure of the lowest component that failed by itself.
func (d *Device) Wait(ctx context.Context, site customdevice.Site) error {
	d.mu.Lock()
	f := d.active[site.Lane]
	delete(d.active, site.Lane)
	d.mu.Unlock()
	if f == nil {
		return nil
	}
	d.latest.CompareAndSwap(f, nil)
	return f.wait(ctx)
}

// Free implements [customdevice.Device].
func (d *Device) Free(b customdevice.Buffer) {
	if t, ok := b.(*Tensor); ok {
		for i, part := range t.parts {
			t.owner.components[i].Free(part)
		}
	}
}

// Close fails the steps that are using the device, ends its goroutines, and closes its components.
func (d *Device) Close() error {
	// One component may be unable to stop until the step has been failed through another.
	d.mu.Lock()
	for _, f := range d.active {
		f.sites[0].Step.Fail(tensor.Errorf(tensor.FailedPrecondition, "device %v is closed; make a new one", d.name))
	}
	d.mu.Unlock()
	errs := make([]error, len(d.components))
	for i, c := range d.components {
		errs[i] = c.Close()
	}
	return errors.Join(errs...)
}
