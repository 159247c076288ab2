package worker

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
)

const (
	// maxRefused bounds the lanes beyond the limit that a client has yet to end.
	maxRefused = 1 << 18
	// maxCallsAhead is also the length of a lane's queue, which therefore never makes the session wait.
	maxCallsAhead = 2 * wire.WindowOps
	// laneOverhead is charged for each lane's queue.
	laneOverhead = 1 << 20
)

// A lane is one of a client's lanes, on the worker, where it is a step of its own.
type lane struct {
	session *session
	id      uint64
	device  *customdevice.Async
	ctx     context.Context // of the step

	// One goroutine at a time has these: the session's, or while busy is set the one that answer has started. Any may
	// use the site's Step.
	site   customdevice.Site
	member *collective.Comm // nil unless the lane has joined a group
	upload *upload          // nil unless its chunks are coming
	ahead  int              // calls since it last waited
	cost   int              // charged to the quota until it finishes
	pinned pinned

	answering sync.WaitGroup
	busy      atomic.Bool // a call is waiting, or the lane has finished; a request other than to cancel is then an error
	finished  atomic.Bool
}

// pinned is what a lane's queue may hold on to, which stays charged to the quota until the lane has waited.
type pinned struct {
	uploads []*value                     // a reference to each
	graphs  map[*graphEntry]*loadedGraph // a use of each
	bytes   int                          // of requests
}

func (s *session) openLane(id uint64, open *protocol.Open) error {
	if int(open.GetDevice()) >= len(s.worker.devices) || open.GetReplica() >= open.GetReplicas() || open.Replicas > wire.MaxReplicas {
		return invalid.Argument("a lane needs one of the %d devices, and one of at most %d replicas", len(s.worker.devices), wire.MaxReplicas)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.lanes[id] != nil || s.refused[id]:
		return invalid.Argument("lane %d is open already", id)
	case len(s.refused) >= maxRefused:
		return wire.ErrTooManyLanes
	case len(s.lanes) >= wire.MaxLanes:
		s.refused[id] = true
		s.outbox.Put(&protocol.Reply{Lane: id, Failure: wire.EncodeFailure(wire.ErrTooManyLanes)})
		return nil
	}
	ctx, step := customdevice.NewStep(cores.WithSharers(s.ctx, open.Sharers))
	l := &lane{session: s, id: id, device: s.worker.devices[open.Device], ctx: ctx, site: step.NewLane()}
	l.site.Replica, l.site.Replicas = int(open.Replica), int(open.Replicas)
	s.lanes[id] = l
	context.AfterFunc(ctx, func() {
		if !l.finished.Load() {
			s.outbox.Put(&protocol.Reply{Lane: id, Failure: wire.EncodeFailure(step.Err())})
		}
	})
	if err := s.worker.memory.Reserve(laneOverhead); err != nil {
		l.refuse("Execute", &l.site, err)
	} else {
		l.cost = laneOverhead
	}
	return nil
}

// lane returns nil unless it is open.
func (s *session) lane(id uint64) *lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lanes[id]
}

// refuse fails the lane as a queued call would.
func (l *lane) refuse(call string, site *customdevice.Site, err error) {
	l.site.Step.Fail(&customdevice.CallError{Call: call[:min(len(call), 100)], Line: site.Line, Err: err})
}

// answer makes a call that waits, on a goroutine that has the lane until it replies.
func (l *lane) answer(ticket uint64, call func() error) {
	l.ahead = 0
	l.busy.Store(true)
	l.answering.Go(func() {
		err := guard.ErrGoexit
		defer func() {
			l.busy.Store(l.finished.Load())
			l.session.outbox.Put(&protocol.Reply{Ticket: ticket, Failure: wire.EncodeFailure(err)})
		}()
		defer guard.Recover(&err)
		err = call()
		err = cmp.Or(l.failure(), err)
	})
}

// failure returns why the lane has failed, and nil once it has finished.
func (l *lane) failure() error {
	if l.finished.Load() {
		return nil
	}
	return l.site.Step.Err()
}

// flush waits for the calls so far, and unpins what they held.
func (l *lane) flush() error {
	err := l.device.Wait(l.ctx, l.site)
	for _, v := range l.pinned.uploads {
		l.session.release(v)
	}
	for d := range l.pinned.graphs {
		l.session.worker.cache.release(d)
	}
	l.session.worker.memory.Release(l.pinned.bytes)
	l.pinned = pinned{}
	return err
}

// finish ends the lane, once.
func (l *lane) finish() error {
	if l.finished.Load() {
		return nil
	}
	l.dropUpload()
	err := l.flush()
	err = cmp.Or(l.failure(), err)
	l.member.Leave(err)
	s := l.session
	s.worker.memory.Release(l.cost)
	l.finished.Store(true)
	l.site.Step.End()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.lanes, l.id)
	return err
}
