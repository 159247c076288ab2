package function

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const recheckInterval = 1024

// checks are what a trace keeps so that it can be compared with the body.
type checks struct {
	form     form
	original outline

	calls     atomic.Uint64
	demands   atomic.Uint64 // those of the function that it has met
	unchecked atomic.Uint64 // the calls that have run without a comparison
	cleared   atomic.Uint64 // of those, the ones that a later comparison vouches for
}

func (c *checks) doubtful() uint64 {
	cleared := c.cleared.Load() // first, so that it is never the larger
	return c.unchecked.Load() - cleared
}

// Recheck has the next call of each trace checked, if the function is [WithRechecks].
func (f *Function) Recheck() {
	if f != nil {
		f.demands.Add(1)
	}
}

// Verify traces the body again for every trace that has run since its last check, and compares the two. It fails if any call
// so far may have run stale ops, so call it before you save or report results. It runs nothing on a device, and checks only a
// function that was made with [WithRechecks].
func (f *Function) Verify(ctx context.Context) error {
	if ctx == nil {
		return invalid.Argument("Verify needs a context")
	}
	if f == nil || f.cache == nil || !f.rechecks {
		return nil
	}
	return ops.Run(context.WithoutCancel(ctx), nil, f.verifyAll)
}

// recheck counts a call, and compares the trace with the body if that is due.
func (f *Function) recheck(s *ops.Scope, t *trace) error {
	c, demands := t.checks, f.demands.Load()
	calls, demanded := c.calls.Add(1), c.demands.Swap(demands) != demands
	if calls == 1 {
		return nil
	}
	if !demanded && calls&(calls-1) != 0 && calls%recheckInterval != 0 {
		c.unchecked.Add(1)
		return nil
	}
	unchecked := c.unchecked.Load()
	r, err := record(s.Context(), s, f.body, c.form)
	if err != nil {
		return err
	}
	difference := c.original.differenceFrom(r.outline())
	switch {
	case difference == "":
		c.cleared.Store(unchecked)
		return nil
	case c.doubtful() > 0:
		return f.foundStale(c, difference)
	}
	return step.Untraceable("its ops change from call to call, " + difference + "; pass what changes as an argument, or keep it in a variable")
}

func (f *Function) verifyAll(s *ops.Scope) error {
	if err := f.stale.Load(); err != nil {
		return *err
	}
	return f.verify(s, f.cache.traces()...)
}

// verify compares those of the traces that have doubtful calls. It goes on if the step fails, since they may be on their
// way out of the cache.
func (f *Function) verify(s *ops.Scope, traces ...*trace) error {
	for _, t := range traces {
		c := t.checks
		if c == nil || c.doubtful() == 0 {
			continue
		}
		unchecked := c.unchecked.Load()
		if difference := f.changeSince(s, t); difference != "" {
			return f.foundStale(c, difference)
		}
		c.cleared.Store(unchecked)
	}
	return nil
}

// changeSince says how the body differs from its trace, or returns "".
func (f *Function) changeSince(s *ops.Scope, t *trace) string {
	r, err := record(context.WithoutCancel(s.Context()), s, f.body, t.checks.form)
	was, is := t.checks.original, r.outline()
	// The body is free to replace a handle that has been released. Unless one of the same type has taken its place, that
	// would explain any difference.
	if !t.usableIn(s) && !errors.Is(err, ErrUntraceable) {
		sameType := func(a, b ops.Handle) bool { return a.Type().Equal(b.Type()) }
		if err != nil || !slices.EqualFunc(was.captured, is.captured, sameType) {
			return ""
		}
		is.captured = was.captured
	}
	if err != nil {
		return fmt.Sprintf("and tracing them fails (%s)", err.Error())
	}
	return was.differenceFrom(is)
}

// foundStale returns an error, and keeps it for Verify in case the step reports another.
func (f *Function) foundStale(c *checks, difference string) error {
	err := tensor.Errorf(tensor.FailedPrecondition,
		"the function's ops have changed, %s, so its last %d calls may have run stale ones; keep what changes in a variable, or run it eagerly", difference, c.doubtful())
	f.stale.CompareAndSwap(nil, &err)
	return err
}

// An outline is a recording as the body made it, to compare with another.
type outline struct {
	nodes    []node
	captured []ops.Handle
	ends     []any // the other inputs' keys, the outputs' ids, and the variables that are assigned
}

func (r *recorder) outline() (o outline) {
	for _, n := range r.nodes {
		o.nodes = append(o.nodes, node{def: n.def, record: n.record, attrs: n.attrs, operands: slices.Clone(n.operands), line: n.line})
	}
	for _, v := range r.inputs {
		if h, ok := v.key.(step.Handle); ok {
			o.captured = append(o.captured, ops.Handle(h))
		} else {
			o.ends = append(o.ends, v.key)
		}
	}
	for _, v := range r.outputs {
		o.ends = append(o.ends, v.id)
	}
	for _, v := range r.assigned {
		o.ends = append(o.ends, v)
	}
	return o
}

func (o outline) differenceFrom(other outline) string {
	for i, n := range other.nodes {
		if i == len(o.nodes) || n.def != o.nodes[i].def || !n.attrs.Equal(o.nodes[i].attrs) ||
			!slices.EqualFunc(n.operands, o.nodes[i].operands, func(a, b *value) bool { return a.id == b.id }) {
			return fmt.Sprintf("first in %s at %s", n.def.Name, n.line)
		}
	}
	if len(o.nodes) != len(other.nodes) || !slices.Equal(o.captured, other.captured) || !slices.Equal(o.ends, other.ends) {
		return "in what it captures, returns or assigns"
	}
	return ""
}
