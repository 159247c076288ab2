package step

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/job"
)

// A target is a device, with the step's lane on it.
type target struct {
	device   customdevice.Device
	whole    *customdevice.Fallback
	site     customdevice.Site
	parallel bool
	direct   bool   // the device has fallback beneath it, so most ops need none above
	joint    *joint // nil unless the device spans processes, which all take part
}

// targetFor needs the mutex.
func (st *step) targetFor(device customdevice.Device) (*target, error) {
	whole, err := customdevice.NewFallback(device)
	if err != nil {
		return nil, err
	}
	for _, t := range st.targets {
		if t.device == device {
			return t, nil
		}
	}
	if st.trace != nil {
		if device != st.trace.device {
			return nil, errOtherDevice
		}
		whole, _ = customdevice.NewFallback(st.trace.recorder) // which is ours
	}
	t := &target{device: device, whole: whole, site: st.control.NewLane()}
	t.direct = st.trace == nil && driver.ShortcutsOf(device).Whole
	if j := job.Of(device); j != nil && !st.alone && st.trace == nil && !st.ended.Load() {
		begun, err := j.Begin(st.control)
		if err != nil {
			return nil, err
		}
		t.joint = &joint{Step: begun, line: callsite.User()}
		st.joints = append(st.joints, t.joint)
	}
	t.site.Replicas = customdevice.Replicas(device)
	_, t.parallel = customdevice.Find[customdevice.Topology](device)
	st.targets = append(st.targets, t)
	return t, nil
}

// nextSite needs the mutex.
func (st *step) nextSite(t *target, line string) customdevice.Site {
	site := t.site
	site.Index, site.Line = st.calls, line
	st.calls++
	return site
}

// execute sends an op to the device. It needs the step's mutex.
func (t *target) execute(ctx context.Context, site *customdevice.Site, op *customdevice.Op, crossesDevices bool, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if !t.direct || crossesDevices {
		return t.whole.Execute(ctx, *site, *op, operands)
	}
	results, err := t.device.Execute(ctx, *site, *op, operands)
	if err != nil {
		return nil, &customdevice.CallError{Call: op.Name, Device: t.device.Name(), Line: site.Line, Err: err}
	}
	return results, nil
}
