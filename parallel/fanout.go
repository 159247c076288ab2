package parallel

import (
	"context"
	"errors"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/slab"
)

// A fanOut derives one lane for each component from a lane of the caller's.
type fanOut struct {
	device    *Device
	lane      uint64
	sites     []customdevice.Site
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
		return nil, invalid("the site has no step; get sites from customdevice.NewStep and Step.NewLane")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	f := d.active[site.Lane]
	if f == nil {
		f = &fanOut{device: d, lane: site.Lane, outermost: site.Group == nil}
		for _, c := range d.components {
			derived := site.Step.NewLane()
			derived.Replica, derived.Replicas, derived.Group = site.Replica+c.start, max(site.Replicas, d.replicas), site.Group
			f.sites = append(f.sites, derived)
		}
		f.regroup()
		d.active[site.Lane] = f
	}
	d.latest.Store(f)
	return f, nil
}

// regroup gives the replicas a fresh group, if that is this device's to do.
func (f *fanOut) regroup() {
	if !f.outermost {
		return
	}
	group, _ := collective.NewGroup(f.device.replicas, f.device.groupOptions...) // New has tried these arguments
	for i := range f.sites {
		f.sites[i].Group = group
	}
}

func (f *fanOut) site(component int, caller *customdevice.Site) *customdevice.Site {
	site := &f.sites[component]
	site.Index, site.Line, site.Inferred = caller.Index, caller.Line, caller.Inferred
	return site
}

// settled waits for the components, and leaves their lanes ready for more.
func (d *Device) settled(ctx context.Context, site *customdevice.Site) (*fanOut, error) {
	f, err := d.fanOutFor(site)
	if err != nil {
		return nil, err
	}
	err = f.wait(ctx)
	f.regroup()
	return f, err
}

// wait waits for all components at once, and has each leave the group when it is done. So a replica that waits in a
// collective which another never entered fails then, and not at the timeout.
func (f *fanOut) wait(ctx context.Context) error {
	errs := make([]error, len(f.sites))
	waitFor := func(i int) {
		site := f.sites[i]
		errs[i] = f.device.components[i].Wait(ctx, site)
		site.Step.Fail(errs[i])
		if f.outermost && errs[i] == nil && ctx.Err() == nil {
			site.Group.Member(site.Replica).Leave(nil)
		}
	}
	var others sync.WaitGroup
	for i := 1; i < len(f.sites); i++ {
		others.Go(func() { waitFor(i) })
	}
	waitFor(0)
	others.Wait()
	for _, err := range errs {
		if err != nil && (f.err == nil || isCancellation(ctx, f.err) && !isCancellation(ctx, err)) {
			f.err = err
		}
	}
	return f.err
}

func isCancellation(ctx context.Context, err error) bool {
	return ctx.Err() != nil && errors.Is(err, ctx.Err())
}
