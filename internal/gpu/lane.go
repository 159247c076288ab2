package gpu

import (
	"cmp"
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
)

// A lane has what its calls have left unfinished. They never overlap, so it needs no lock.
type lane struct {
	device *Device
	site   customdevice.Site // of the latest call, with the line of its latest op
	op     string            // that op
	queued bool              // there is work that it has not waited for
	err    error             // the first failure in that work

	staged      [][]byte // pinned memory that the queue may be reading
	stagedBytes int

	checklist *checklist
	checks    []int // the numbers of those that it has queued since it last waited
	launches  int   // likewise
}

// begin starts a call, which ends with d.calls.Done.
func (d *Device) begin(ctx context.Context, site *customdevice.Site, op string) (*lane, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	return d.laneOf(site, op), nil
}

func (d *Device) laneOf(site *customdevice.Site, op string) *lane {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.lanes[site.Lane]
	if l == nil {
		l = &lane{device: d, checklist: d.joinChecklist(site.Step)}
		d.lanes[site.Lane] = l
	}
	if op != "" {
		l.site, l.op = *site, op
	}
	return l
}

// origin says where a failure of the latest op comes from.
func (l *lane) origin() customdevice.CallError {
	return customdevice.CallError{Call: l.op, Device: l.device.name, Replica: l.site.Replica, Replicas: l.site.Replicas, Line: l.site.Line}
}

func blame(origin customdevice.CallError, err error) error {
	origin.Err = err
	return &origin
}

// issue launches the kernels of one op.
func (l *lane) issue(launch func(*kernels.Launcher)) (err error) {
	k := kernels.NewLauncher(l, driver.KernelSite(&l.site))
	defer func() { err = k.Finish() }() // also if it panics
	launch(k)
	return nil
}

// maxLaunches bounds what a lane that never waits has to remember, and the work that is left when its step is cancelled.
const maxLaunches = 1 << 12

// Launch implements [kernels.Queue].
func (l *lane) Launch(p *kernels.Program, groups int, arrays []backend.Memory, numbers []byte) error {
	kernel, err := l.device.programs.load(p)
	if err != nil {
		return err
	}
	for i := range arrays {
		arrays[i] = cmp.Or(arrays[i], l.device.untouched)
	}
	l.queued = true
	l.launches++
	if err := l.device.compute.Launch(kernel, groups, p.Threads, arrays, numbers); err != nil || l.launches < maxLaunches {
		return err
	}
	return l.settle()
}

// Take implements [kernels.Queue].
func (l *lane) Take(size int) (backend.Memory, error) { return l.device.memory.take(size) }

// Table implements [kernels.Queue].
func (l *lane) Table(data []byte) (backend.Memory, error) { return l.constant(string(data), data) }

// Release implements [kernels.Queue].
func (l *lane) Release(memory backend.Memory) { l.device.memory.release(memory) }

// Hardware implements [kernels.Queue].
func (l *lane) Hardware() kernels.Hardware { return l.device.hardware }

// settle waits for the lane's work, and returns the first failure in that, or in its step's checks before it.
func (l *lane) settle() error {
	if !l.queued {
		return l.err
	}
	status, err := l.readStatus()
	if err = cmp.Or(drain(l.device.compute), err); err != nil {
		l.fail(blame(l.origin(), fmt.Errorf("this op, or one that was queued before it: %w", err)))
	} else if err := l.checklist.failureIn(status); err != nil {
		l.fail(err)
	} else {
		l.checklist.pass(l.checks)
	}
	for _, pinned := range l.staged {
		l.device.staging.give(pinned)
	}
	l.queued, l.staged, l.stagedBytes, l.checks, l.launches = false, nil, 0, nil, 0
	return l.err
}

// readStatus queues the copy of what the checks report, if there are any.
func (l *lane) readStatus() ([]byte, error) {
	status := l.checklist.toRead()
	if status.Len() == 0 {
		return nil, nil
	}
	pinned, err := l.stage(statusBytes)
	if err != nil {
		return nil, err
	}
	return pinned, l.device.compute.Read(pinned, status.Memory, 0)
}

// fail fails the step at once, so that no other replica goes on waiting for this one.
func (l *lane) fail(err error) {
	l.err = cmp.Or(l.err, err)
	if l.site.Step != nil {
		l.site.Step.Fail(l.err)
	}
}

// Wait implements [customdevice.Device]. Kernels that are queued cannot be cancelled.
func (d *Device) Wait(_ context.Context, site customdevice.Site) error {
	d.mu.Lock()
	l := d.lanes[site.Lane]
	delete(d.lanes, site.Lane)
	d.mu.Unlock()
	if l == nil {
		return nil
	}
	defer d.leaveChecklist(l.checklist)
	if err := d.enter(); err != nil {
		return cmp.Or(l.err, err) // its checks can no longer be read
	}
	defer d.calls.Done()
	return l.settle()
}
