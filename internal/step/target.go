package step

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/job"
)

// A target is a device, with the step's lane on it.
type target struct {
	device   customdevice.Device
	whole    driver.Executor
	site     customdevice.Site // of the lane; it never changes
	next     customdevice.Site // scratch, guarded by the step's mutex
	parallel bool
	joint    *joint // nil unless the device spans processes, which all take part
}

// targetFor needs the mutex.
func (st *step) targetFor(device customdevice.Device) (*target, error) {
	whole, err := driver.NewExecutor(device)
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
		whole, _ = driver.NewExecutor(st.trace.recorder) // which is ours
	}
	t := &target{device: device, whole: whole, site: st.control.NewLane()}
	if j := job.Of(device); j != nil && !st.alone && st.trace == nil && !st.ended.Load() {
		begun, err := j.Begin(st.control)
		if err != nil {
			return nil, err
		}
		t.joint = &joint{Step: begun, line: callsite.User()}
		st.joints = append(st.joints, t.joint)
	}
	t.site.Replicas = customdevice.Replicas(device)
	t.next = t.site
	_, t.parallel = customdevice.Find[customdevice.Topology](device)
	st.targets = append(st.targets, t)
	return t, nil
}

// nextSite returns the site of a call, which is valid until the next. It needs the mutex.
func (st *step) nextSite(t *target, line string, inferred bool) *customdevice.Site {
	t.next.Index, t.next.Line, t.next.Inferred = st.calls, line, inferred
	st.calls++
	return &t.next
}
