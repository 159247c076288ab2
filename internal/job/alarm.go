package job

import (
	"context"

	"github.com/lockstep/lockstep/internal/ccl"
)

// An Alarm lets one process interrupt what the others are waiting for, outside any collective. It costs no message until it
// is raised. A nil one does nothing.
type Alarm struct {
	group  *ccl.Comm
	cancel context.CancelFunc
}

// NewAlarm returns a context that ends when any process raises the alarm. All must make their alarms in the same order, and
// meet before one is raised. For a nil job, it returns ctx and nil.
func (j *Job) NewAlarm(ctx context.Context) (context.Context, *Alarm) {
	if j == nil {
		return ctx, nil
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.alarms++
	a := &Alarm{group: (*ccl.Comm)(j.processes).Duplicate(alarmGroup(j.alarms))}
	ctx, a.cancel = context.WithCancel(ctx)
	a.group.OnLeave(a.cancel)
	return ctx, a
}

// Raise tells all processes.
func (a *Alarm) Raise() {
	if a != nil {
		a.group.Leave(nil)
	}
}

// Close frees the alarm, and ends its context in this process.
func (a *Alarm) Close() {
	if a != nil {
		a.group.Forget()
		a.cancel()
	}
}
