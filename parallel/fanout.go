package parallel

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/tensor"
)

var queues = bridge.Devices.(interface {
	StartWait(context.Context, *customdevice.Async, customdevice.Site, func(error) (woke bool))
})

// A fanOut derives one lane for each component from a lane of the caller's.
type fanOut struct {
	device    *Device
	lane      uint64
	sites     []customdevice.Site
	used      []bool // the lanes that have had a call since their last wait
	outermost bool
	err       error
	operands  []customdevice.Buffer // scratch
	tensors   slab.Slab[Tensor]
	parts     slab.Slab[customdevice.Buffer]
}

func (d *Device) fanOutFor(site *customdevice.Site) (*fanOut, error) {
	if f := d.latest.Load(); f != nil && f.lane == site.Lane {
		return f, nil
	}
	if site.Step == nil {
		return nil, invalid.Argument("the site has no step; get sites from customdevice.NewStep and Step.NewLane")
	}
	if site.Replica+d.replicas > site.Replicas {
		return nil, invalid.Argument("the device has %d replicas, but is called as if it had fewer; give each wrapper around it a method Unwrap() customdevice.Device", d.replicas)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	f := d.active[site.Lane]
	if f == nil {
		f = &fanOut{device: d, lane: site.Lane, used: make([]bool, len(d.components))}
		for _, c := range d.components {
			derived := site.Step.NewLane()
			derived.Replica, derived.Replicas = site.Replica+c.start, site.Replicas
			f.sites = append(f.sites, derived)
		}
		d.active[site.Lane] = f
	}
	d.latest.Store(f)
	return f, nil
}

// regroup gives the replicas the caller's group or, if there is none, one of their own that they have not left.
func (f *fanOut) regroup(site *customdevice.Site) (err error) {
	d, group := f.device, site.Group
	switch f.outermost = group == nil && d.spread == nil && site.Replicas <= d.replicas; {
	case !f.outermost || f.sites[0].Group != nil:
	case d.meetingPlace != nil:
		group, err = d.meetingPlace.NewGroup(site.Step.Context(), customdevice.Leaves(d), d.groupOptions...)
	default:
		group, err = collective.NewGroup(d.replicas, d.groupOptions...)
	}
	if group != nil && group != f.sites[0].Group {
		for i := range f.sites {
			f.sites[i].Group = group
		}
	}
	return err
}

func (f *fanOut) site(component int, caller *customdevice.Site) *customdevice.Site {
	site := &f.sites[component]
	f.used[component] = true
	site.Index, site.Line, site.Inferred, site.Signature = caller.Index, caller.Line, caller.Inferred, caller.Signature
	return site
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
	// A call that went to only one, such as a download, has met nobody.
	if first := slices.Index(f.used, true); slices.Contains(f.used[first+1:], true) {
		f.awaitAll(ctx)
	}
	for i, c := range f.device.components {
		if !f.used[i] {
			continue
		}
		err := c.Wait(ctx, f.sites[i])
		f.sites[i].Step.Fail(err)
		if err != nil && (f.err == nil || isCancellation(ctx, f.err) && !isCancellation(ctx, err)) {
			f.err = err
		}
	}
	clear(f.used)
	for i := 0; f.outermost && i < len(f.sites); i++ {
		f.sites[i].Group = nil
	}
	return f.err
}

// awaitAll waits for all components at once, and has each leave the group when it is done. So a replica that waits in a
// collective which another never entered fails then, and not at the timeout.
func (f *fanOut) awaitAll(ctx context.Context) {
	step, all := f.sites[0].Step, make(chan struct{})
	defer context.AfterFunc(ctx, func() { step.Fail(tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))) })()
	var pending atomic.Int32
	pending.Store(int32(len(f.sites)))
	for i, c := range f.device.components {
		f.used[i] = true
		queues.StartWait(ctx, c.Async, f.sites[i], func(err error) bool {
			if step.Fail(err); f.outermost && err == nil && ctx.Err() == nil && f.sites[i].Group != nil {
				for replica := c.start; replica < c.stop; replica++ {
					f.sites[i].Group.Member(replica).Leave(nil)
				}
			}
			last := pending.Add(-1) == 0
			if last {
				close(all)
			}
			return last
		})
	}
	<-all
}

func isCancellation(ctx context.Context, err error) bool {
	return ctx.Err() != nil && errors.Is(err, ctx.Err())
}
