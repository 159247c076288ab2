package parallel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/internal/stream"
	"github.com/lockstep/lockstep/tensor"
)

// A Device runs each op on all of its components. It is safe for concurrent use: each step has its own queues,
// so one that blocks or fails leaves the others alone.
type Device struct {
	native
	name         customdevice.Name
	devices      []customdevice.Device
	components   []component
	replicas     int
	job          *job.Job          // if it spans processes
	rendezvous   driver.Rendezvous // if some leaf has one
	library      string            // of native collectives, if all leaves in this process have the same
	queueOptions []customdevice.AsyncOption
	groupOptions []collective.Option
	groupConfig  ccl.Config
	shardsFrom   int          // bytes, or 0 if it shards no variable
	union        driver.Union // of the components that share a memory, if there are several
	members      []int        // its replicas
	streams      *stream.Set[call, customdevice.Buffer]
}

type native = driver.Native

// A component holds the replicas from start up to stop.
type component struct {
	driver.Executor
	start, stop int
	nested      bool
	member      int // of the union, or -1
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

// WithSharding divides each mirrored variable of at least minBytes among the replicas, by rows, together with its
// gradient and the optimizer's state for it. Variables of up to about 4,096 elements always stay whole. The option has
// no effect on a parallel device that is a component of another.
//
// Sharding needs no change to a model's code, and changes no bit of its results. A variable is gathered when an op
// needs it whole, and dropped soon after; [ops.Gather] along axis 0 fetches only the rows that it names. Across
// processes, reading a sharded variable, or a value computed from variables alone, is therefore a collective that every
// process must make.
func WithSharding(minBytes int) Option {
	return func(d *settings) { d.shardsFrom = cmp.Or(minBytes, 1) }
}

// New returns a parallel device over the given ones. A device may be listed more than once. The parallel device
// owns them from then on: closing it closes them.
func New(devices []customdevice.Device, options ...Option) (*Device, error) {
	if len(devices) == 0 {
		return nil, invalid.Argument("a parallel device needs at least one device; try cpu.Devices(2)")
	}
	d := &Device{name: customdevice.LocalName("PARALLEL", 0), devices: slices.Clone(devices)}
	option.Apply((*settings)(d), options)
	if d.shardsFrom < 0 {
		return nil, invalid.Argument("WithSharding was given %d; give the least size to shard, in bytes, or 0", d.shardsFrom)
	}
	var streamed []stream.Device[customdevice.Buffer]
	for i, device := range devices {
		whole, err := driver.NewExecutor(device)
		if err != nil {
			return nil, fmt.Errorf("component %d: %w", i, err)
		}
		if job.Of(device) != nil {
			return nil, invalid.Argument("component %d spans processes, and so must be the outermost parallel device; give all the devices to parallel.Join", i)
		}
		_, nested := customdevice.Find[customdevice.Topology](device)
		_, optsOut := customdevice.Find[spin.OptsOut](device)
		start := d.replicas
		d.replicas += customdevice.Replicas(device)
		d.components = append(d.components, component{Executor: whole, start: start, stop: d.replicas, nested: nested})
		streamed = append(streamed, stream.Device[customdevice.Buffer]{Free: whole.Free, Spins: !optsOut})
	}
	for _, leaf := range customdevice.Leaves(d) {
		if rendezvous, ok := customdevice.Find[driver.Rendezvous](leaf); ok {
			d.rendezvous = rendezvous
		}
	}
	streams, err := stream.NewSet[call](streamed, d.closedError, d.queueOptions)
	if err != nil {
		return nil, err
	}
	if _, err := collective.NewGroup(d.replicas, d.groupOptions...); err != nil {
		return nil, err
	}
	d.streams, d.groupConfig = streams, ccl.Configure(d.groupOptions)
	d.library = driver.CollectiveLibrary(d)
	d.unite()
	d.offerShortcuts(d)
	return d, nil
}

// offerShortcuts does so for d as users get it.
func (d *Device) offerShortcuts(as customdevice.Device) {
	d.native = driver.NewNative(as, driver.Shortcuts{Execute: d.fanOut, View: d.view, ShardsFrom: d.shardsFrom})
}

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Components implements [customdevice.Topology].
func (d *Device) Components() []customdevice.Device { return d.devices }

// Queues implements [customdevice.Queueing].
func (*Device) Queues() bool { return true }

// A Tensor is a parallel device's buffer: one buffer for each component. Programs use it through an ops.Handle.
type Tensor struct {
	_ [0]func() // not comparable, so that it can gain any field
	future
	typ  customdevice.Type
	self [1]customdevice.Buffer // saves allocating the slice for a single result
}

type future = stream.Future[customdevice.Buffer]

// Type implements [customdevice.Buffer].
func (t *Tensor) Type() customdevice.Type { return t.typ }

func (d *Device) own(b customdevice.Buffer) (*Tensor, error) {
	t, err := owned.By[*Tensor](&d.streams.Store, b)
	if errors.Is(err, owned.ErrForeign) {
		return nil, invalid.Argument("the buffer belongs to another device; replicate, shard or pack it")
	}
	return t, err
}

// Upload implements [customdevice.Device]. The result is mirrored.
func (d *Device) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	op := customdevice.Op{Results: []customdevice.Type{customdevice.TypeOf(t)}}
	results, err := d.place(ctx, &site, op, slices.Repeat([]customdevice.Buffer{customdevice.Host{Tensor: t}}, len(d.components)))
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
	l, err := d.settled(ctx, &site)
	if err != nil {
		return nil, err
	}
	part, err := d.streams.Part(&t.future, 0)
	if err != nil {
		return nil, err
	}
	return d.components[0].Download(ctx, l.direct(0), part)
}

// view is Download without the copy.
func (d *Device) view(b customdevice.Buffer) *tensor.Tensor {
	t, err := d.own(b)
	if err != nil {
		return nil
	}
	part, err := d.streams.Part(&t.future, 0)
	if err != nil {
		return nil
	}
	return driver.View(d.devices[0], part)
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
	return d.fanOut(ctx, &site, &driver.Op{Op: op, Record: catalog.Of(op.Name)}, operands)
}

// fanOut queues an op whose operands and results are all the device's.
func (d *Device) fanOut(ctx context.Context, site *customdevice.Site, op *driver.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	l, err := d.begin(site, op)
	if err != nil {
		return nil, err
	}
	for _, b := range operands {
		t, err := d.own(b)
		if err != nil {
			return nil, err
		}
		l.futures = append(l.futures, &t.future)
	}
	l.call.opaque = d.union != nil && isOpaque(op)
	l.call.meeting, l.wary = l.meetingFor(operands), l.wary || l.call.opaque
	return l.push(ctx)
}

// Wait implements [customdevice.Device]. It returns the failure of the lowest component that failed by itself.
func (d *Device) Wait(ctx context.Context, site customdevice.Site) error {
	q := d.streams.Find(site.Lane)
	if q == nil {
		return nil
	}
	defer d.streams.Retire(q)
	return q.Runner.(*lane).wait(ctx)
}

// Free implements [customdevice.Device].
func (d *Device) Free(b customdevice.Buffer) {
	if t, ok := b.(*Tensor); ok {
		stream.Free(&t.future)
	}
}

// Close fails the steps that are using the device, ends its goroutines, and closes its components.
func (d *Device) Close() error {
	if !d.streams.Close() {
		return nil
	}
	errs := make([]error, len(d.components))
	for i, c := range d.components {
		errs[i] = c.Close()
	}
	return errors.Join(errs...)
}

func (d *Device) closedError() error {
	return tensor.Errorf(tensor.FailedPrecondition, "device %s is closed; make a new one", d.name.Short())
}
