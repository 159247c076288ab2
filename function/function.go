// Package function traces a Go function once, optimizes its ops, and from then on runs them as one call.
//
// A traced function reaches each replica as one queued item, and a device may run it in its own way: the CPU device
// fuses ops and plans their memory. The results have the bits of the eager ones.
//
// The body runs when it is traced, and not at each call. Go values that it uses are fixed then, and so are the handles
// and variables that it captures, though not those variables' values. Pass whatever changes as an argument. Random draws
// are fresh at each call. An op whose result is not used may be left out, and then cannot fail.
package function

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A Body is a function of handles. It must do its work through the scope that it is given.
type Body func(s *ops.Scope, args []ops.Handle) []ops.Handle

// ErrUntraceable is in the error of a call whose body can only run eagerly: it reads a traced value, shards or packs
// data, or uses a second device. Its code is FailedPrecondition.
var ErrUntraceable = step.ErrUntraceable

// A Function is a body and its traces. It is safe for concurrent use, and holds no memory on any device.
type Function struct {
	name     string
	body     Body
	capacity int
	rechecks bool

	cache   *cache
	demands atomic.Uint64         // calls of Recheck
	stale   atomic.Pointer[error] // says which trace was found to have run stale
}

// An Option configures a Function.
type Option func(*settings)

type settings Function // so that no option can be applied to one that is in use

// WithCacheSize sets how many traces are kept, from 1 on. The default is 32, and the least recently used goes first.
// Once a few have gone, a new kind of call runs eagerly until it has come 16 times while that trace lay unused. A
// call with large values is always traced, since it would take several times the memory eagerly.
func WithCacheSize(traces int) Option { return func(f *settings) { f.capacity = traces } }

// WithRechecks guards against a body that depends on changing Go values. The body is traced again at calls 2, 4, 8 and
// so on, then every 1,024, and after [Function.Recheck], and the call fails if its ops differ. If no stale trace can have
// run yet, that is an [ErrUntraceable]. A trace is also checked before it leaves the cache, and by [Function.Verify].
// Since rechecks make a trace dearer, a kind of call beyond the first four runs eagerly until it comes again, unless
// its values are large.
func WithRechecks() Option { return func(f *settings) { f.rechecks = true } }

// New returns a function. Its name shows in graphs and errors.
func New(name string, body Body, options ...Option) *Function {
	f := &Function{name: name, body: body, capacity: 32}
	option.Apply((*settings)(f), options)
	f.cache = newCache(f.capacity, f.rechecks) // nil for a bad size, which a call explains
	return f
}

// Call gives what the body would, on the scope's device or else on that of the first argument. It traces the body
// for each new device, mode, size of part, and set of argument types and shapes. Concurrent first calls trace once.
//
// Inside another trace the body simply becomes part of that one. Under a gradient tape it runs eagerly, so that the
// tape sees its ops: for speed, trace the function that takes the gradient, or end the tape with [ops.Scope.Tidy]. It
// also runs eagerly if an argument is something that the body captures or reads, which a trace would take for two values.
func (f *Function) Call(s *ops.Scope, args ...ops.Handle) []ops.Handle {
	if err := f.check(); err != nil {
		return []ops.Handle{s.Fail(customdevice.OpCall, err)}
	}
	// In a step that has failed, the body gives the right number of failed handles.
	if s.Err() != nil || engine(s).Traced() || engine(s).Observed() {
		return f.body(s, slices.Clone(args))
	}
	s, args = place(s, args)
	t, err := f.traceFor(s, args)
	if errors.Is(err, errBeingTraced) || err == nil && (t == nil || t.confuses(s, args)) {
		return f.body(s, args)
	}
	if err == nil && f.rechecks {
		err = f.recheck(s, t)
	}
	if err == nil {
		return t.call(s, args)
	}
	if errors.Is(err, ErrUntraceable) { // which says that the calls so far were sound
		err = cmp.Or(f.verifyAll(s), err)
	}
	s.Fail(f.name, err)
	return f.body(s, args)
}

// Graph returns the optimized graph that Call would run for such arguments. It runs none of it.
func (f *Function) Graph(s *ops.Scope, args ...ops.Handle) (*customdevice.Graph, error) {
	if err := cmp.Or(f.check(), s.Err()); err != nil {
		return nil, err
	}
	if engine(s).Traced() {
		return nil, invalid.Argument("a function has no graph of its own inside another's trace; ask outside")
	}
	s, args = place(s, args)
	t, err := f.traceFor(s, args)
	if t == nil && err == nil {
		t, err = f.newTrace(s, args)
	}
	if err != nil {
		return nil, err
	}
	return t.graph, nil
}

func (f *Function) check() error {
	if f == nil || f.body == nil || f.cache == nil {
		return invalid.Argument("the function needs a body and a cache size of 1 or more; make it with function.New")
	}
	return nil
}

// place settles the device, and brings the arguments there as an op would.
func place(s *ops.Scope, args []ops.Handle) (*ops.Scope, []ops.Handle) {
	for i := 0; s.Device() == nil && i < len(args); i++ {
		s = s.On(args[i].Device())
	}
	if s.Device() == nil {
		s.Fail(customdevice.OpCall, invalid.Argument("neither the scope nor an argument has a device; choose one with Scope.On"))
	}
	args = slices.Clone(args)
	for i, arg := range args {
		if !arg.IsZero() && (arg.Device() != s.Device() || !engine(s).Usable(step.Handle(arg))) {
			args[i] = ops.Apply(s, customdevice.OpAlias, nil, arg)
		}
	}
	return s, args
}

var errBeingTraced = tensor.Errorf(tensor.FailedPrecondition, "the same step is tracing the function; ask for its graph afterwards")

// traceFor returns the trace for such arguments, or nil if the cache has no room for it.
func (f *Function) traceFor(s *ops.Scope, args []ops.Handle) (*trace, error) {
	for key := signatureOf(s, args); s.Err() == nil; {
		e, isNew, evicted := f.cache.find(s.Context(), key, args, f.demands.Load())
		if e == nil {
			return nil, nil
		}
		if isNew {
			return f.fill(e, s, args, evicted)
		}
		// The body may be calling itself through an outer scope, and then waiting could never end.
		if !e.isDone() && e.step == s.Context() {
			return nil, errBeingTraced
		}
		select {
		case <-e.done:
		case <-s.Context().Done():
			continue
		}
		if e.trace != nil && e.trace.usableIn(s) {
			return e.trace, nil
		}
		if f.cache.remove(key, e) && e.trace != nil {
			if err := f.verify(s, e.trace); err != nil {
				return nil, err
			}
		}
	}
	return nil, s.Err()
}

// fill traces the body for a new entry, once it has seen that the traces which made room for it were not stale.
func (f *Function) fill(e *entry, s *ops.Scope, args []ops.Handle, evicted []*trace) (_ *trace, err error) {
	defer close(e.done) // also if the body panics
	if err := f.verify(s, evicted...); err != nil {
		return nil, err
	}
	e.trace, err = f.newTrace(s, args)
	if err != nil {
		return nil, err
	}
	f.cache.learn(footprintOf(args, e.trace.graph))
	return e.trace, nil
}

func (f *Function) newTrace(s *ops.Scope, args []ops.Handle) (*trace, error) {
	r, err := record(s.Context(), s, f.body, formOf(s, args))
	if err != nil {
		return nil, err
	}
	return r.finish(f.name, f.rechecks)
}
