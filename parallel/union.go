package parallel

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// worthSharing is the bytes of an op's operands and results from which doing it once saves more than meeting costs.
const worthSharing = 64 << 10

// unite has the components that share a memory work as one, if there are several.
func (d *Device) unite() {
	var devices []customdevice.Device
	var replicas []int
	shared := d.mostSharedMemory()
	for i := range d.components {
		c := &d.components[i]
		c.member = -1
		if shared != nil && driver.MemoryOf(d.devices[i]) == shared {
			c.member = len(devices)
			devices, replicas = append(devices, d.devices[i]), append(replicas, c.start)
		}
	}
	if len(devices) > 1 {
		d.union, d.members = driver.Unite(devices, replicas), replicas
	}
}

// mostSharedMemory returns the one that the most components have, or nil if none has one.
func (d *Device) mostSharedMemory() (most any) {
	counts := map[any]int{}
	for _, device := range d.devices {
		if memory := driver.MemoryOf(device); memory != nil {
			counts[memory]++
			if counts[memory] > counts[most] {
				most = memory
			}
		}
	}
	return most
}

// componentOf returns the index of the component that is a member of the union.
func (d *Device) componentOf(member int) int {
	return slices.IndexFunc(d.components, func(c component) bool { return c.member == member })
}

// isComplete reports whether the union's members are all that a call's collectives concern.
func (l *lane) isComplete() bool {
	d := l.device
	return l.outermost && len(d.members) == d.replicas && !d.groupConfig.Hooked()
}

// meetingFor returns one if the union is to do the lane's latest call, and otherwise nil.
func (l *lane) meetingFor(operands []customdevice.Buffer) *meeting {
	c := &l.call
	switch record := c.Record; {
	case l.device.union == nil || c.opaque || c.shared.Timer != nil:
		return nil
	case c.Name == customdevice.OpCall:
	case record.View || !record.BuiltIn() || !areMirrored(c.Results):
		return nil
	case record.Collective && (record.Combines == nil || !l.isComplete()):
		return nil
	case record.Collective && !l.device.union.OnHost(): // however small, it would wait for a copy each way
	case !isLarge(operands, c.Results):
		return nil
	}
	return l.newMeeting()
}

// isOpaque reports whether an op, or one in its graph, may wait for anything.
func isOpaque(op *driver.Op) bool {
	if op.Record.BuiltIn() {
		return false
	}
	if g := op.Graph(); g != nil {
		return ir.MayWait(g, ir.ForAnything)
	}
	def, err := customdevice.LookupOp(op.Name)
	return err == nil && op.Record.Waits(def.Collective, def.Pure || def.JointlyPure) == ir.ForAnything
}

func areMirrored(results []customdevice.Type) bool {
	return len(results) > 0 && !slices.ContainsFunc(results, func(t customdevice.Type) bool { return t.Kind != customdevice.Mirrored })
}

func isLarge(operands []customdevice.Buffer, results []customdevice.Type) bool {
	bytes := 0
	for _, t := range results {
		bytes += t.Len(1) * t.DType.Size()
	}
	for _, b := range operands {
		bytes += b.Type().Len(1) * b.Type().DType.Size()
	}
	return bytes >= worthSharing
}

// A meeting is one call of the union. Each member comes to it on its own goroutine, once its operands are ready. The last
// does the work for all, and the others help with its kernels or park.
type meeting struct {
	complete bool
	inOpaque *atomic.Int32 // the lane's, or nil if no opaque call has come before
	done     chan struct{} // closed once the rest is set
	worked   atomic.Bool   // set after that, unless the meeting is off
	results  [][]customdevice.Buffer
	err      error

	mu      sync.Mutex // guards the rest
	calls   []driver.Call
	missing int  // members that have not come
	off     bool // one has given up, so the work will not be done
}

func (l *lane) newMeeting() *meeting {
	members := len(l.device.members)
	m := &meeting{complete: l.isComplete(), done: make(chan struct{}), calls: make([]driver.Call, members), missing: members}
	if l.wary {
		m.inOpaque = &l.inOpaque
	}
	return m
}

// attend returns a member's results.
func (m *meeting) attend(ctx context.Context, d *Device, c *call, member int, own driver.Call) ([]customdevice.Buffer, error) {
	m.mu.Lock()
	m.calls[member] = own
	m.missing--
	first, last := m.missing == len(m.calls)-1, m.missing == 0 && !m.off
	soon := m.missing > 0 && m.missing < cores.Threads(ctx) // those to come have cores to do so on
	m.mu.Unlock()
	if last {
		m.work(ctx, d, c)
	}
	if soon {
		cores.Assist(ctx, m.worked.Load)
	}
	if first && !m.worked.Load() {
		m.chair(ctx, d, c)
	}
	<-m.done
	if m.err != nil {
		return nil, m.err
	}
	return m.results[member], nil
}

func (m *meeting) work(ctx context.Context, d *Device, c *call) {
	defer m.worked.Store(true)
	defer close(m.done)
	defer guard.Recover(&m.err)
	if c.places {
		m.results, m.err = d.union.Upload(ctx, m.calls[0].Operands[0].(customdevice.Host).Tensor)
	} else {
		m.results, m.err = d.union.Execute(ctx, &c.Op, m.calls, m.complete)
	}
	if due, ok := errors.AsType[*driver.MemberError](m.err); ok {
		m.err = d.components[d.componentOf(due.Member)].Blame(m.calls[due.Member].Site, c.name(), due.Err)
	}
}

// chair is what the first member does: it calls the meeting off if the others may never come.
func (m *meeting) chair(ctx context.Context, d *Device, c *call) {
	err := m.watch(ctx, d, c)
	if err == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.missing == 0 { // the work has begun, and uses every member's operands
		return
	}
	if errors.Is(err, errLate) {
		err = m.errTimedOut(d)
	}
	m.off, m.err = true, err
	close(m.done)
}

// opaquePatience is how long members wait for one that is in an opaque call, which may in turn be waiting for them.
const opaquePatience = 50 * time.Millisecond

var errLate = errors.New("a member is late")

// watch returns why the meeting is to be called off, or nil once it is done. A member of a failed step never comes. Like a
// collective, a call that has one does not wait past the group's timeout.
func (m *meeting) watch(ctx context.Context, d *Device, c *call) error {
	var expired, impatient <-chan time.Time
	if c.hasCollective() {
		expired = time.After(d.groupConfig.Timeout())
	}
	if m.inOpaque != nil {
		impatient = time.Tick(opaquePatience)
	}
	for step := c.shared.Step.Context(); ; {
		select {
		case <-m.done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-step.Done():
			return step.Err()
		case <-expired:
			return errLate
		case <-impatient:
			if m.inOpaque.Load() > 0 {
				return customdevice.ErrDeclined // so each does the call by itself
			}
		}
	}
}

func (c *call) hasCollective() bool {
	if g := c.Graph(); g != nil {
		return ir.MayWait(g, ir.InCollective)
	}
	return c.Record != nil && c.Record.Collective
}

// errTimedOut needs the mutex.
func (m *meeting) errTimedOut(d *Device) error {
	var absent []int
	for member, call := range m.calls {
		if call.Site == nil {
			absent = append(absent, d.members[member])
		}
	}
	return tensor.Errorf(tensor.DeadlineExceeded, "the other replicas waited %v for replicas %v; see what those are running, or raise the group's timeout",
		d.groupConfig.Timeout(), absent)
}

// runUnited is a member's part in a meeting. It reports false if that was declined, and the member is on its own.
func (l *lane) runUnited(ctx context.Context, i int, c *call, operands []customdevice.Buffer) (_ []customdevice.Buffer, done bool, _ error) {
	site, component := l.siteOn(i, c), &l.device.components[i]
	results, err := c.meeting.attend(ctx, l.device, c, component.member, driver.Call{Site: site, Operands: operands})
	switch {
	case err == nil:
		return results, true, nil
	case errors.Is(err, customdevice.ErrDeclined):
		return nil, false, nil
	}
	return nil, true, l.Blame(i, c, err)
}
