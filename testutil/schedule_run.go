package testutil

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/tensor"
)

// callTimeout is far more than delays and holds add up to while a member waits for a long chain of others.
const callTimeout = 1000 * time.Hour

// A groupProgram is what each member of a group runs.
type groupProgram[Result any] struct {
	t      *testing.T
	size   int
	member func(context.Context, *collective.Comm) (Result, error)
}

// A groupRun is a finished run of a program under one schedule.
type groupRun[Result any] struct {
	*runObserver
	results []Result
	errs    []error
	panics  []error // by member, for one that did not return; runtime.Goexit counts too
	err     error   // the first of the members'
	hang    error
}

func (p groupProgram[Result]) run(s schedule) (r *groupRun[Result]) {
	size := max(p.size, 0)
	r = &groupRun[Result]{runObserver: newRunObserver(s, size), results: make([]Result, size), errs: make([]error, size), panics: make([]error, size)}
	defer func() {
		if value := recover(); value != nil { // synctest found every goroutine blocked
			r.noteHang(value)
		}
	}()
	synctest.Test(p.t, func(t *testing.T) {
		member := func(ctx context.Context, c *collective.Comm) error { return r.runMember(ctx, c, p.member) }
		r.err = collective.Run(t.Context(), p.size, member,
			ccl.WithSimulation[collective.Option](r.runObserver),
			collective.WithTimeout(callTimeout),
			collective.WithStallWarning(callTimeout, slog.New(slog.DiscardHandler)))
	})
	return r
}

func (r *groupRun[Result]) runMember(ctx context.Context, c *collective.Comm, member func(context.Context, *collective.Comm) (Result, error)) (err error) {
	var result Result
	rank, returned := c.Rank(), false
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.results[rank], r.errs[rank], r.returned[rank] = result, err, true
		if !returned {
			r.panics[rank] = err
		}
	}()
	defer guard.Recover(&err)
	r.sleep(rank, -1)
	err = guard.ErrGoexit
	result, err = member(ctx, c)
	returned = true
	return err
}

func (r *groupRun[Result]) noteHang(value any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := fmt.Errorf("the program hangs outside its collectives: %v", value)
	if rank := slices.Index(r.returned, false); rank >= 0 {
		r.hang = fmt.Errorf("%w\nmember %d never returned; %s", err, rank, r.log.summary(rank))
	} else if r.injected == nil { // a member that fails may leave a goroutine behind
		r.hang = err
	}
}

// describe says what was done to the run.
func (r *groupRun[Result]) describe() string {
	switch {
	case r.injected == nil:
		return "delayed calls"
	case r.oneSided:
		return fmt.Sprintf("member %d alone getting an error from its call %d, %s", r.injected.Member, r.injected.number+1, r.injectedText)
	default:
		return fmt.Sprintf("member %d failing in its call %d, %s", r.injected.Member, r.injected.number+1, r.injectedText)
	}
}

// failure returns what went wrong, apart from the results. Once a call was made to fail, members may return errors.
func (r *groupRun[Result]) failure() error {
	if r.hang != nil {
		return r.hang
	}
	if r.injected == nil {
		return r.withFailedCall(r.err)
	}
	for rank, err := range r.panics {
		if err != nil {
			return fmt.Errorf("member %d: %w", rank, err)
		}
	}
	for _, call := range r.log.failed() {
		if tensor.CodeOf(call.err) == tensor.DeadlineExceeded {
			return call.err
		}
	}
	return nil
}

// withFailedCall adds the line to the error of a call that a member left without making, which has none.
func (r *groupRun[Result]) withFailedCall(err error) error {
	if !errors.Is(err, tensor.Aborted) {
		return err
	}
	failed := r.log.failed()
	if len(failed) == 0 {
		return err
	}
	call := failed[0]
	err = fmt.Errorf("%w\nmember %d was waiting in its %v", err, call.Member, call)
	absent := call.Peer
	if absent == ccl.Nobody {
		absent = slices.IndexFunc(r.log, func(calls []*loggedCall) bool { return !slices.ContainsFunc(calls, isFailed) })
	}
	if absent < 0 {
		return err
	}
	return fmt.Errorf("%w\n%s", err, r.log.summary(absent))
}

// withDroppedError adds the failed call that is likeliest to be behind a member's wrong result: its own, or else one
// whose member went on as if nothing had happened.
func (r *groupRun[Result]) withDroppedError(rank int, err error) error {
	failed := r.log.failed()
	i := slices.IndexFunc(failed, func(c *loggedCall) bool { return c.Member == rank })
	if i < 0 {
		i = slices.IndexFunc(failed, func(c *loggedCall) bool { return r.errs[c.Member] == nil || r.wentOn(c) })
	}
	if i < 0 {
		return err
	}
	return fmt.Errorf("%w\n%w", err, errDropped(failed[i]))
}

// wentOn reports whether a call's member made another after it, and that one succeeded.
func (r *groupRun[Result]) wentOn(call *loggedCall) bool {
	return slices.ContainsFunc(r.log.after(call), func(c *loggedCall) bool { return !isFailed(c) })
}

// ignoredInjection returns an error if the member whose call was made to fail neither said so nor tried again, which
// would take more calls than usual.
func (r *groupRun[Result]) ignoredInjection(usual callLog) error {
	call := r.injected
	if call == nil || !call.awaited || r.errs[call.Member] != nil || len(r.log[call.Member]) > len(usual[call.Member]) {
		return nil
	}
	return errDropped(call)
}

func errDropped(call *loggedCall) error {
	return fmt.Errorf("member %d dropped the error of its %v: %w", call.Member, call, call.err)
}
