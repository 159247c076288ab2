package parallel

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/internal/stream"
)

// A call is what a task asks of every component.
type call struct {
	site   customdevice.Site // the caller's, with the replicas' group
	op     customdevice.Op
	places bool // its one operand comes from outside the device
}

// A fanOut derives one lane for each component from a lane of the caller's, and is the runner of its stream.
type fanOut struct {
	// These never change, so the components' goroutines can read them.
	device *Device
	stream *stream.Stream[call, customdevice.Buffer]
	lanes  []uint64 // by component

	// The rest is the caller's. The goroutines read outermost only while the caller waits.
	_         [64]byte
	used      []bool            // the lanes that have had a call since their last wait
	latest    customdevice.Site // of the latest call, which the waits report
	group     *collective.Group
	outermost bool      // the group is this device's own
	futures   []*future // of the call under way
	tensors   slab.Slab[Tensor]
}

func (d *Device) fanOutFor(site *customdevice.Site) (*fanOut, error) {
	if site.Step == nil || site.Lane == 0 {
		return nil, invalid.Argument("the site has no step; get sites from customdevice.NewStep and Step.NewLane")
	}
	if site.Replica+d.replicas > site.Replicas {
		return nil, invalid.Argument("the device has %d replicas, but is called as if it had fewer; give each wrapper around it a method Unwrap() customdevice.Device", d.replicas)
	}
	q, err := d.streams.Open(site.Lane, site.Step)
	if err != nil {
		return nil, err
	}
	if q.Runner == nil {
		f := &fanOut{device: d, stream: q, lanes: make([]uint64, len(d.components)), used: make([]bool, len(d.components))}
		f.latest = *site
		for i := range f.lanes {
			f.lanes[i] = site.Step.NewLane().Lane
		}
		q.Runner = f
	}
	return q.Runner.(*fanOut), nil
}

// begin starts a call that goes to every component, and gives it the replicas' group.
func (d *Device) begin(c *call) (*fanOut, error) {
	f, err := d.fanOutFor(&c.site)
	if err != nil {
		return nil, err
	}
	if d.job != nil {
		d.job.Place(&c.site, &c.op)
	}
	f.futures = f.futures[:0]
	f.latest.Index, f.latest.Line = c.site.Index, c.site.Line
	return f, f.regroup(&c.site)
}

// regroup gives the replicas the caller's group or, if there is none, one of their own that they have not left.
func (f *fanOut) regroup(site *customdevice.Site) (err error) {
	d := f.device
	f.outermost = site.Group == nil && d.job == nil && site.Replicas <= d.replicas
	switch {
	case site.Group != nil:
		f.group = site.Group
	case !f.outermost || f.group != nil:
	case d.rendezvous != nil:
		f.group, err = d.rendezvous.NewGroup(site.Step.Context(), customdevice.Leaves(d), d.groupOptions...)
	default:
		f.group, err = collective.NewGroup(d.replicas, d.groupOptions...)
	}
	site.Group = f.group
	return err
}

// push queues a call once for all components. Its operands are in f.futures.
func (f *fanOut) push(ctx context.Context, c *call) ([]customdevice.Buffer, error) {
	operands := len(f.futures)
	results := f.newTensors(c.op.Results)
	if err := f.stream.Push(ctx, c, operands, f.futures); err != nil {
		return nil, err
	}
	for i := range f.used {
		f.used[i] = true
	}
	return results, nil
}

// newTensors returns them as buffers, and appends them to f.futures.
func (f *fanOut) newTensors(types []customdevice.Type) (results []customdevice.Buffer) {
	for i, typ := range types {
		t := &f.tensors.Take(1)[0]
		f.stream.Init(&t.future)
		t.typ = typ
		if i == 0 {
			results = t.self[:0]
		}
		results, f.futures = append(results, t), append(f.futures, &t.future)
	}
	return results
}

// derive turns a copy of the caller's site into a component's.
func (f *fanOut) derive(component int, site *customdevice.Site) {
	site.Lane = f.lanes[component]
	site.Replica += f.device.components[component].start
}

// direct returns the site of a call that the caller makes to a component itself, once the stream is empty.
func (f *fanOut) direct(component int, caller *customdevice.Site) customdevice.Site {
	site := *caller
	f.latest.Index, f.latest.Line = site.Index, site.Line
	site.Group, f.used[component] = f.group, true
	f.derive(component, &site)
	return site
}

// Run implements [stream.Runner].
func (f *fanOut) Run(ctx context.Context, i int, c *call, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	site, component := c.site, &f.device.components[i]
	f.derive(i, &site)
	switch {
	case c.places:
		return component.receive(ctx, site, c.op, operands[0])
	case c.op.Name == customdevice.OpCall || slices.ContainsFunc(c.op.Results, customdevice.Type.Ragged):
		return component.Execute(ctx, site, c.op.Part(component.start, component.stop), operands)
	}
	return component.Execute(ctx, site, c.op, operands)
}

// Wait implements [stream.Runner]. The component's replicas then leave the group. So one that waits in a collective
// which another never entered fails then, and not at the timeout.
func (f *fanOut) Wait(ctx context.Context, i int, c *call) error {
	site, component := c.site, &f.device.components[i]
	f.derive(i, &site)
	err := component.Wait(ctx, site)
	site.Step.Fail(err)
	if f.outermost && site.Group != nil && ctx.Err() == nil && site.Step.Err() == nil {
		for replica := component.start; replica < component.stop; replica++ {
			site.Group.Member(replica).Leave(nil)
		}
	}
	return err
}

// Blame implements [stream.Runner].
func (f *fanOut) Blame(i int, c *call, err error) error {
	name := cmp.Or(c.op.Name, customdevice.MethodUpload.String())
	return &customdevice.CallError{Call: name, Device: f.device.components[i].Name(), Line: c.site.Line, Err: err}
}

// settled waits for the components, and leaves their lanes ready for more.
func (d *Device) settled(ctx context.Context, site *customdevice.Site) (*fanOut, error) {
	f, err := d.fanOutFor(site)
	if err != nil {
		return nil, err
	}
	return f, f.wait(ctx)
}

func (f *fanOut) wait(ctx context.Context) error {
	c := call{site: f.latest}
	c.site.Group = f.group
	err := f.stream.Wait(ctx, &c, f.used)
	c.site.Step.Fail(err)
	clear(f.used)
	if f.outermost {
		f.group = nil
	}
	return err
}
