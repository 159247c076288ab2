// Package function traces a Go function once, optimizes its ops, and from then on runs them as one call.
//
// A traced function reaches each replica as one queued item, and a device may run it in its own way: the CPU device
// fuses ops and plans their memory. The results have the bits of the eager ones.
//
// The body runs only when it is traced. Go values that it uses are fixed then, and so are the handles and variables
// that it captures, though not those variables' values. Pass whatever changes as an argument. Random draws are fresh
// at each call. An op whose result is not used may be left out, and then cannot fail.
package function

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A Body is a function of handles. It must do its work through the scope that it is given.
type Body func(s *ops.Scope, args []ops.Handle) []ops.Handle

// ErrUntraceable is in the error of a call whose body can only run eagerly: it reads a traced value, shards or packs
// data, or uses a second device. Its code is FailedPrecondition.
var ErrUntraceable = staging.ErrUntraceable

// A Function is a body and its traces. It is safe for concurrent use, and holds no memory on any device.
type Function struct {
	name     string
	body     Body
	capacity int
	rechecks bool

	demands atomic.Uint64 // calls of Recheck

	mu     sync.Mutex
	traces *simplelru.LRU[signature, *entry]
}

// An Option configures a Function.
type Option func(*settings)

type settings Function // so that no option can be applied to one that is in use

// WithCacheSize sets how many traces are kept, from 1 on. The default is 32, and the least recently used goes first.
func WithCacheSize(traces int) Option { return func(f *settings) { f.capacity = traces } }

// WithRechecks guards against a body that depends on changing Go values. The body is traced again at calls 2, 4, 8 and
// so on, then every 1,024, and after [Function.Recheck], and the call fails if its ops differ. If no stale trace can have
// run yet, that is an [ErrUntraceable].
func WithRechecks() Option { return func(f *settings) { f.rechecks = true } }

// New returns a function. Its name shows in graphs and errors.
func New(name string, body Body, options ...Option) *Function {
	f := &Function{name: name, body: body, capacity: 32}
	option.Apply((*settings)(f), options)
	f.traces, _ = simplelru.NewLRU[signature, *entry](f.capacity, nil) // nil for a bad size, which a call explains
	return f
}

// Call gives what the body would, on the scope's device or else on that of the first argument. It traces the body
// for each new device, mode, part, and set of argument types and shapes. Concurrent first calls trace once.
//
// Inside another trace the body simply becomes part of that one. Under a gradient tape it runs eagerly, so that the
// tape sees its ops: for speed, trace the function that takes the gradient, or end the tape with [ops.Scope.Tidy]. It
// also runs eagerly if an argument is something that the body captures or reads, which a trace would take for two values.
func (f *Function) Call(s *ops.Scope, args ...ops.Handle) []ops.Handle {
	if err := f.check(); err != nil {
		return []ops.Handle{s.Fail(customdevice.OpCall, err)}
	}
	// In a step that has failed, the body gives the right number of failed handles.
	if s.Err() != nil || core.Traced(s) || core.Observed(s) {
		return f.body(s, slices.Clone(args))
	}
	s, args = place(s, args)
	t, err := f.traceFor(s, args)
	if errors.Is(err, errBeingTraced) {
		return f.body(s, args)
	}
	if err == nil && f.rechecks {
		err = f.recheck(s, t, args)
	}
	if err != nil {
		s.Fail(f.name, err)
		return f.body(s, args)
	}
	if t.confuses(s, args) {
		return f.body(s, args)
	}
	return t.call(s, args)
}

// Recheck has the next call of each trace checked, if the function is [WithRechecks].
func (f *Function) Recheck() {
	if f != nil {
		f.demands.Add(1)
	}
}

// Graph returns the optimized graph that Call would run for such arguments. It runs none of it.
func (f *Function) Graph(s *ops.Scope, args ...ops.Handle) (*customdevice.Graph, error) {
	if err := cmp.Or(f.check(), s.Err()); err != nil {
		return nil, err
	}
	if core.Traced(s) {
		return nil, invalid.Argument("a function has no graph of its own inside another's trace; ask outside")
	}
	t, err := f.traceFor(place(s, args))
	if err != nil {
		return nil, err
	}
	return t.graph, nil
}

func (f *Function) check() error {
	if f == nil || f.body == nil || f.traces == nil {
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
		if !arg.IsZero() && (arg.Device() != s.Device() || !core.Usable(s, arg)) {
			args[i] = ops.Apply(s, customdevice.OpAlias, nil, arg)
		}
	}
	return s, args
}

// A signature is all that a trace depends on.
type signature struct {
	device      customdevice.Device
	mode        ops.Mode
	start, stop int
	arguments   string
}

func signatureOf(s *ops.Scope, args []ops.Handle) signature {
	text := make([]byte, 0, 128)
	for _, arg := range args {
		t := arg.Type()
		text = append(binary.AppendUvarint(text, uint64(slices.Index(args, arg))), byte(t.DType), byte(t.Kind))
		shapes := 1
		if t.Ragged() {
			shapes = customdevice.Replicas(s.Device())
		}
		for replica := range shapes {
			text = binary.AppendUvarint(text, uint64(len(t.ShapeOn(replica))+1))
			for _, length := range t.ShapeOn(replica) {
				text = binary.AppendUvarint(text, uint64(length))
			}
		}
		text = append(text, 0)
	}
	start, stop := core.Part(s)
	return signature{s.Device(), s.Mode(), start, stop, string(text)}
}

// An entry is a trace that somebody has begun. It is nil if they failed.
type entry struct {
	done  chan struct{}
	step  context.Context // of whoever began it
	trace *trace
}

var errBeingTraced = tensor.Errorf(tensor.FailedPrecondition, "the same step is tracing the function; ask for its graph afterwards")

func (f *Function) traceFor(s *ops.Scope, args []ops.Handle) (*trace, error) {
	for key := signatureOf(s, args); s.Err() == nil; {
		f.mu.Lock()
		e, begun := f.traces.Get(key)
		if !begun {
			e = &entry{done: make(chan struct{}), step: s.Context()}
			f.traces.Add(key, e)
		}
		f.mu.Unlock()
		if !begun {
			return f.fill(e, s, args)
		}
		select {
		case <-e.done:
		default:
			if e.step == s.Context() { // the body may be calling itself through an outer scope, so waiting could never end
				return nil, errBeingTraced
			}
		}
		select {
		case <-e.done:
		case <-s.Context().Done():
			continue
		}
		if e.trace != nil && e.trace.usableIn(s) {
			return e.trace, nil
		}
		f.mu.Lock()
		if current, _ := f.traces.Peek(key); current == e {
			f.traces.Remove(key)
		}
		f.mu.Unlock()
	}
	return nil, s.Err()
}

func (f *Function) fill(e *entry, s *ops.Scope, args []ops.Handle) (*trace, error) {
	defer close(e.done) // also if the body panics
	r, err := record(s, f.body, args)
	if err != nil {
		return nil, err
	}
	e.trace, err = r.finish(f.name, f.rechecks)
	return e.trace, err
}

const recheckInterval = 1024

func (f *Function) recheck(s *ops.Scope, t *trace, args []ops.Handle) error {
	calls, demands := t.calls.Add(1), f.demands.Load()
	if demanded := t.demands.Swap(demands) != demands; calls == 1 || !demanded && calls&(calls-1) != 0 && calls%recheckInterval != 0 {
		return nil
	}
	unchecked := calls - 1 - max(t.checked.Swap(calls), 1)
	r, err := record(s, f.body, args)
	if err != nil {
		return err
	}
	difference := t.original.differenceFrom(r.outline())
	switch {
	case difference == "":
		return nil
	case unchecked == 0:
		return staging.Untraceable("its ops change from call to call, " + difference + "; pass what changes as an argument, or keep it in a variable")
	}
	return tensor.Errorf(tensor.FailedPrecondition,
		"the function's ops have changed, %s, so its last %d calls may have run stale ones; keep what changes in a variable, or run it eagerly", difference, unchecked)
}
