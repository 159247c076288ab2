package gpu

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/tensor"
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

	status backend.Memory // where checks report, or 0 if there have been none since the last wait
	checks []check        // by number, from 1
}

// A check is a kernel that looks for bad data in the operands of an op.
type check struct {
	origin  customdevice.CallError
	explain kernels.Explanation
}

// statusBytes is the size of what check.c reports.
const statusBytes = 3 * 8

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
		l = &lane{device: d}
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
	return l.device.compute.Launch(kernel, groups, p.Threads, arrays, numbers)
}

// Take implements [kernels.Queue].
func (l *lane) Take(size int) (backend.Memory, error) { return l.device.memory.take(size) }

// Table implements [kernels.Queue].
func (l *lane) Table(data []byte) (backend.Memory, error) { return l.constant(string(data), data) }

// Release implements [kernels.Queue].
func (l *lane) Release(memory backend.Memory) { l.device.memory.release(memory) }

// Hardware implements [kernels.Queue].
func (l *lane) Hardware() kernels.Hardware { return l.device.hardware }

// maxChecks bounds what a lane that never waits has to remember.
const maxChecks = 1 << 14

// Check implements [kernels.Queue].
func (l *lane) Check(explain kernels.Explanation) (_ backend.Memory, number int, err error) {
	if len(l.checks) == maxChecks {
		if err := l.settle(); err != nil {
			return 0, 0, err
		}
	}
	if l.status == 0 {
		status, err := l.upload(make([]byte, statusBytes))
		if err != nil {
			return 0, 0, err
		}
		l.status = status
	}
	l.checks = append(l.checks, check{l.origin(), explain})
	return l.status, len(l.checks), nil
}

// settle waits for the lane's work, and returns its first failure.
func (l *lane) settle() error {
	if !l.queued {
		return l.err
	}
	report, readErr := l.readStatus()
	if err := cmp.Or(drain(l.device.compute), readErr); err != nil {
		l.fail(l.origin(), fmt.Errorf("this op, or one that was queued before it: %w", err))
	} else if report != nil {
		l.interpret(report)
	}
	for _, pinned := range l.staged {
		l.device.staging.give(pinned)
	}
	l.device.memory.release(l.status)
	l.queued, l.staged, l.stagedBytes, l.status, l.checks = false, nil, 0, 0, nil
	return l.err
}

// readStatus queues the copy of what the checks report, if there have been any.
func (l *lane) readStatus() ([]byte, error) {
	if l.status == 0 {
		return nil, nil
	}
	report, err := l.stage(statusBytes)
	if err != nil {
		return nil, err
	}
	return report, l.device.compute.Read(report, l.status, 0)
}

func (l *lane) interpret(report []byte) {
	word := func(i int) int64 { return int64(binary.LittleEndian.Uint64(report[8*i:])) }
	switch number := word(0); {
	case number < 0 || number > int64(len(l.checks)):
		l.fail(l.origin(), tensor.Errorf(tensor.Internal, "the GPU reports the failure of check %d, of %d", number, len(l.checks)))
	case number > 0:
		l.fail(l.checks[number-1].origin, l.checks[number-1].explain(int(word(1)), word(2)))
	}
}

// fail fails the step at once, so that no other replica goes on waiting for this one.
func (l *lane) fail(origin customdevice.CallError, err error) {
	l.err = cmp.Or(l.err, blame(origin, err))
	if l.site.Step != nil {
		l.site.Step.Fail(l.err)
	}
}

// Wait implements [customdevice.Device].
func (d *Device) Wait(_ context.Context, site customdevice.Site) error {
	d.mu.Lock()
	l := d.lanes[site.Lane]
	delete(d.lanes, site.Lane)
	d.mu.Unlock()
	if l == nil {
		return nil
	}
	if err := d.enter(); err != nil {
		return cmp.Or(l.err, err) // its checks can no longer be read
	}
	defer d.calls.Done()
	return l.settle()
}
