package worker

import (
	"cmp"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// valueOverhead is charged for each value, graph node and stalled request.
const valueOverhead = 512

// A value is a client's buffer. It is freed with its last reference: the client has one, and so has each call that is
// using it.
type value struct {
	lane *lane // that made it; no other may use the value until that has finished

	// The session's goroutine sets these while it holds a reference.
	buffer customdevice.Buffer // nil if the call that should have made it failed
	cost   int                 // charged to the quota

	refs int // guarded by the session's mutex
}

// declare enters new values, even if they cannot be made, since the client will free them. A refusal fails the lane,
// and an error the session.
func (l *lane) declare(declared ...*protocol.Value) (values []*value, types []customdevice.Type, refusal, err error) {
	s, quota := l.session, l.session.worker.memory
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range declared {
		if s.values[d.GetId()] != nil {
			return nil, nil, nil, invalid.Argument("value %d exists already", d.GetId())
		}
		if err := quota.Reserve(valueOverhead); err != nil {
			return nil, nil, err, nil // freeing what is not there does nothing
		}
		v := &value{lane: l, cost: valueOverhead, refs: 1}
		s.values[d.GetId()] = v
		t, err := wire.DecodeType(d.GetType(), 1)
		values, types = append(values, v), append(types, t)
		refusal = cmp.Or(refusal, err, l.failure())
		if refusal != nil {
			continue
		}
		refusal = quota.Reserve(wire.SizeOf(t))
		if refusal == nil {
			v.cost += wire.SizeOf(t)
		}
	}
	return values, types, cmp.Or(refusal, l.failure()), nil
}

// acquire returns a value that the lane may use, with a reference for the caller to release.
func (l *lane) acquire(id uint64) (*value, error) {
	l.session.mu.Lock()
	defer l.session.mu.Unlock()
	v := l.session.values[id]
	switch {
	case v == nil || v.buffer == nil:
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the client has no value %d here", id)
	case v.lane != l && !v.lane.finished.Load() || v.lane.device != l.device:
		return nil, invalid.Argument("value %d belongs to another device, or to another lane that is still open", id)
	}
	v.refs++
	return v, nil
}

// free drops the client's reference.
func (s *session) free(id uint64) {
	s.mu.Lock()
	v := s.values[id]
	delete(s.values, id)
	s.mu.Unlock()
	if v != nil {
		s.release(v)
	}
}

func (s *session) release(v *value) {
	s.mu.Lock()
	v.refs--
	last := v.refs == 0
	s.mu.Unlock()
	if !last {
		return
	}
	if v.buffer != nil {
		v.lane.device.Free(v.buffer)
	}
	s.worker.memory.Release(v.cost)
}
