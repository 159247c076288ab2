package step

import (
	"errors"
	"slices"

	"github.com/lockstep/lockstep/internal/driver"
)

// end waits for the step, and then prepares, votes and commits. Nothing after the vote can fail the step, since other
// processes may have committed it by then.
func (st *step) end(bodyErr error) error {
	st.control.Fail(bodyErr)
	err := st.settle(bodyErr)
	if err == nil {
		err = st.prepare()
	}
	err = st.vote(err)
	for _, participant := range st.participants {
		participant.Finish(err)
	}
	for _, j := range st.joints {
		j.End(err == nil)
	}
	if err != nil {
		st.failure.Store(&err)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	for i := 0; err != nil && i < len(st.values); i++ {
		st.values[i].release() // keeping takes a step that succeeds
	}
	st.values, st.targets, st.joints, st.observers, st.participants = nil, nil, nil, nil, nil
	st.restored, st.window = nil, window{}
	st.op = driver.Op{} // a kept handle keeps its step, and must not keep a graph
	st.control.End()
	return err
}

// prepare gives the participants their last chance to refuse the step.
func (st *step) prepare() error {
	for _, participant := range st.participants {
		if p, ok := participant.(Preparer); ok {
			if err := p.Prepare(st.propose); err != nil {
				return err
			}
		}
	}
	return nil
}

// settle waits for the devices, and returns the step's root cause.
func (st *step) settle(bodyErr error) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	// Releasing first lets a device that queues reuse each buffer as soon as its last op has run.
	st.values = slices.DeleteFunc(st.values, func(v *value) bool {
		if !v.keep {
			v.release()
		}
		return !v.keep
	})
	for slot, v := range st.values {
		v.slot = int32(slot)
	}
	var cause error
	for _, t := range st.targets {
		if err := t.whole.Wait(st.ctx, t.site); err != nil && cause == nil {
			cause = st.rootCause(err)
			st.control.Fail(cause)
		}
	}
	if cause == nil {
		cause = st.control.Err()
	}
	if cause != nil && errors.Is(bodyErr, cause) {
		cause = bodyErr // the same cause, in the caller's words
	}
	if cause != nil {
		st.failure.Store(&cause)
	}
	st.ended.Store(true)
	return cause
}
