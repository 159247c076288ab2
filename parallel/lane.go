package parallel

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/internal/stream"
)

// A call is what a task asks of every component. It is kept small, since it passes from core to core.
type call struct {
	driver.Op
	shared *customdevice.Site // all of the caller's but the three fields below, with the replicas' group; it never changes
	index  int
	line   string

	meeting *meeting // nil unless the union does it

	inferred bool
	places   bool // its one operand comes from outside the device
	opaque   bool // it may wait for anything, even for another replica's later call
}

func (c *call) name() string { return cmp.Or(c.Name, customdevice.MethodUpload.String()) }

// A lane is one of the caller's. It derives one for each component, and is the runner of their stream.
type lane struct {
	// These never change, so the components' goroutines can read them.
	device   *Device
	stream   *stream.Stream[call, customdevice.Buffer]
	branches []branch

	inOpaque atomic.Int32 // components that are running an opaque call

	// The rest is the caller's. The goroutines read outermost only while the caller waits.
	_         [64]byte
	call      call      // the latest
	futures   []*future // its operands, and then its results
	used      []bool    // the components that have had a call since their last wait
	group     *collective.Group
	outermost bool              // the group is this device's own
	wary      bool              // it has had an opaque call
	placed    customdevice.Site // scratch
	tensors   slab.Slab[Tensor]
}

// A branch is a component's lane. It is its goroutine's while there are tasks, and otherwise the caller's.
type branch struct {
	id     uint64
	site   customdevice.Site
	shared *customdevice.Site // from which site was derived
	_      [64]byte
}

func (d *Device) laneOf(site *customdevice.Site) (*lane, error) {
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
		l := &lane{device: d, stream: q, branches: make([]branch, len(d.components)), used: make([]bool, len(d.components))}
		for i := range l.branches {
			l.branches[i].id = site.Step.NewLane().Lane
		}
		l.at(site)
		q.Runner = l
	}
	return q.Runner.(*lane), nil
}

// begin starts a call that goes to every component.
func (d *Device) begin(site *customdevice.Site, op *driver.Op) (*lane, error) {
	l, err := d.laneOf(site)
	if err != nil {
		return nil, err
	}
	if d.job != nil {
		l.placed = *site
		site = &l.placed
		d.job.Place(site, &op.Op)
	}
	if err := l.regroup(site); err != nil {
		return nil, err
	}
	l.at(site)
	l.call.Op, l.futures = *op, l.futures[:0]
	l.call.meeting, l.call.places, l.call.opaque = nil, false, false
	return l, nil
}

// at gives the call its site, and the lane's group.
func (l *lane) at(site *customdevice.Site) {
	c := &l.call
	c.index, c.line, c.inferred = site.Index, site.Line, site.Inferred
	if c.shared == nil || c.shared.Group != l.group || c.shared.Signature != site.Signature || c.shared.Timer != nil || site.Timer != nil {
		c.shared = new(*site)
		c.shared.Group = l.group
	}
}

// regroup gives the replicas the caller's group or, if there is none, one of their own that they have not left.
func (l *lane) regroup(site *customdevice.Site) (err error) {
	d := l.device
	l.outermost = site.Group == nil && d.job == nil && site.Replicas <= d.replicas
	switch {
	case site.Group != nil:
		l.group = site.Group
	case !l.outermost || l.group != nil:
	case d.rendezvous != nil:
		l.group, err = d.rendezvous.NewGroup(site.Step.Context(), customdevice.Leaves(d), d.groupOptions...)
	default:
		l.group, err = collective.NewGroup(d.replicas, d.groupOptions...)
		if err == nil && d.library != "" {
			(*ccl.Group)(l.group).HoldVotes()
		}
	}
	return err
}

// push queues the call once for all components.
func (l *lane) push(ctx context.Context) ([]customdevice.Buffer, error) {
	operands := len(l.futures)
	results := l.newTensors(l.call.Results)
	if err := l.stream.Push(ctx, &l.call, operands, l.futures); err != nil {
		return nil, err
	}
	for i := range l.used {
		l.used[i] = true
	}
	return results, nil
}

// newTensors returns them as buffers, and appends them to l.futures.
func (l *lane) newTensors(types []customdevice.Type) (results []customdevice.Buffer) {
	for i, typ := range types {
		t := &l.tensors.Take(1)[0]
		l.stream.Init(&t.future)
		t.typ = typ
		if i == 0 {
			results = t.self[:0]
		}
		results, l.futures = append(results, t), append(l.futures, &t.future)
	}
	return results
}

// siteOn returns a component's site for a call, which is valid until its next.
func (l *lane) siteOn(component int, c *call) *customdevice.Site {
	b := &l.branches[component]
	if b.shared != c.shared {
		b.shared, b.site = c.shared, *c.shared
		b.site.Lane = b.id
		b.site.Replica += l.device.components[component].start
	}
	b.site.Index, b.site.Line, b.site.Inferred = c.index, c.line, c.inferred
	return &b.site
}

// direct returns the site of the call for the caller to make on a component itself, once the stream is empty.
func (l *lane) direct(component int) customdevice.Site {
	l.used[component] = true
	return *l.siteOn(component, &l.call)
}

// Run implements [stream.Runner].
func (l *lane) Run(ctx context.Context, i int, c *call, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	site, component := l.siteOn(i, c), &l.device.components[i]
	if c.meeting != nil && component.member >= 0 {
		if results, done, err := l.runUnited(ctx, i, c, operands); done {
			return results, err
		}
	}
	if c.opaque {
		l.inOpaque.Add(1)
		defer l.inOpaque.Add(-1)
	}
	switch {
	case c.places:
		return component.receive(ctx, *site, c.Op.Op, operands[0])
	case c.Name == customdevice.OpCall || slices.ContainsFunc(c.Results, customdevice.Type.Ragged):
		return component.Run(ctx, site, &driver.Op{Op: c.Part(component.start, component.stop), Record: c.Record}, operands)
	}
	return component.Run(ctx, site, &c.Op, operands)
}

// Wait implements [stream.Runner]. The component's replicas then leave the group. So one that waits in a collective
// which another never entered fails then, and not at the timeout.
func (l *lane) Wait(ctx context.Context, i int, c *call) error {
	site, component := l.siteOn(i, c), &l.device.components[i]
	err := component.Wait(ctx, *site)
	site.Step.Fail(err)
	if l.outermost && site.Group != nil && ctx.Err() == nil && site.Step.Err() == nil {
		for replica := component.start; replica < component.stop; replica++ {
			site.Group.Member(replica).Leave(nil)
		}
	}
	return err
}

// Blame implements [stream.Runner].
func (l *lane) Blame(i int, c *call, err error) error {
	return l.device.components[i].Blame(l.siteOn(i, c), c.name(), err)
}

// settled waits for the components, and leaves their lanes ready for more.
func (d *Device) settled(ctx context.Context, site *customdevice.Site) (*lane, error) {
	l, err := d.laneOf(site)
	if err != nil {
		return nil, err
	}
	err = l.wait(ctx)
	l.at(site)
	return l, err
}

func (l *lane) wait(ctx context.Context) error {
	l.call.Op, l.call.meeting = driver.Op{}, nil
	err := l.stream.Wait(ctx, &l.call, l.used)
	l.call.shared.Step.Fail(err)
	clear(l.used)
	if l.outermost {
		l.group = nil
	}
	return err
}
