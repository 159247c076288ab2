package ccl

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

var errTimeout = errors.New("the group's timeout passed")

// A deadline is the context of a call over a transport: its caller's, with the group's timeout. A timer costs as much as a
// small call, so the timeout starts only once somebody waits on the context, or keeps polling it.
type deadline struct {
	parent  context.Context
	timeout time.Duration
	polls   atomic.Int32

	arming sync.Once
	armed  atomic.Bool // the next two are set
	timed  context.Context
	cancel context.CancelFunc
}

// freePolls is how often Err may be called before that counts as waiting.
const freePolls = 256

func (d *deadline) arm() context.Context {
	d.arming.Do(func() {
		d.timed, d.cancel = context.WithTimeoutCause(d.parent, d.timeout, errTimeout)
		d.armed.Store(true)
	})
	return d.timed
}

func (d *deadline) current() context.Context {
	if d.armed.Load() {
		return d.timed
	}
	return d.parent
}

func (d *deadline) Deadline() (time.Time, bool) { return d.arm().Deadline() }
func (d *deadline) Done() <-chan struct{}       { return d.arm().Done() }
func (d *deadline) Value(key any) any           { return d.current().Value(key) }

func (d *deadline) Err() error {
	if d.polls.Add(1) == freePolls {
		d.arm()
	}
	return d.current().Err()
}

// release stops the timer, if there is one.
func (d *deadline) release() {
	if d.armed.Load() {
		d.cancel()
	}
}
