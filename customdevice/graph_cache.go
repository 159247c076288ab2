package customdevice

import (
	"errors"
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A GraphCache holds what a device has compiled from each graph, here called its form. Unlike a map, it does not keep
// the graphs alive: once the garbage collector finds that nothing can call a graph again, the cache drops its form. A
// form must therefore not point to its graph.
//
// Forms are dropped only within Get, Sweep and Close, on the goroutine that calls them, so beneath [OnOneThread] that
// happens on the device's thread. As with Free, work that uses the form may still be queued. A cache is safe for
// concurrent use.
type GraphCache[Form any] struct {
	drop func(Form)

	mu      sync.Mutex // guards the rest, and is never held while compiling or dropping
	entries map[weak.Pointer[Graph]]*cachedForm[Form]
	dropped []*cachedForm[Form] // their notice is due
	closed  bool
}

type cachedForm[Form any] struct {
	cleanup runtime.Cleanup

	mu   sync.Mutex // guards the rest, and is held while compiling
	form Form
	made bool
	err  error // why it will never be made
}

// NewGraphCache returns an empty cache. It calls drop once for each form that is no longer needed, unless drop is nil.
func NewGraphCache[Form any](drop func(Form)) *GraphCache[Form] {
	return &GraphCache[Form]{drop: drop}
}

// Get returns the form of g, and calls compile if there is none yet. If compile returns ErrDeclined, later calls return
// that without compiling; other errors are not cached. Get first calls Sweep. The form stays valid for as long as the
// caller holds g, or until Close.
func (c *GraphCache[Form]) Get(g *Graph, compile func(*Graph) (Form, error)) (none Form, _ error) {
	if g == nil || compile == nil {
		return none, invalid.Argument("the cache needs a graph, as from Op.Graph of a Call, and a function that compiles it")
	}
	defer runtime.KeepAlive(g)
	c.Sweep()
	e := c.entryOf(g)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.made || e.err != nil {
		return e.form, e.err
	}
	form, err := compile(g)
	if errors.Is(err, ErrDeclined) {
		e.err = err
	}
	if err != nil {
		return none, err
	}
	e.form, e.made = form, true
	return form, nil
}

func (c *GraphCache[Form]) entryOf(g *Graph) *cachedForm[Form] {
	key := weak.Make(g)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return &cachedForm[Form]{err: errCacheClosed}
	}
	if c.entries == nil {
		c.entries = map[weak.Pointer[Graph]]*cachedForm[Form]{}
	}
	if c.entries[key] == nil {
		self := weak.Make(c) // so that a graph does not keep a device that was dropped
		cleanup := runtime.AddCleanup(g, func(key weak.Pointer[Graph]) { self.Value().noteDropped(key) }, key)
		c.entries[key] = &cachedForm[Form]{cleanup: cleanup}
	}
	return c.entries[key]
}

// noteDropped runs on the collector's goroutine, and so calls nothing of the device's.
func (c *GraphCache[Form]) noteDropped(key weak.Pointer[Graph]) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[key]; e != nil {
		c.dropped = append(c.dropped, e)
		delete(c.entries, key)
	}
}

// Sweep drops the forms of graphs that have been garbage collected. Call it in the device's Wait, so that they are
// dropped even if Get is never called again.
func (c *GraphCache[Form]) Sweep() {
	c.mu.Lock()
	dropped := c.dropped
	c.dropped = nil
	c.mu.Unlock()
	for _, e := range dropped {
		form, made := e.take()
		if made && c.drop != nil {
			c.drop(form)
		}
	}
}

// take waits for a compilation that is under way, and prevents another.
func (e *cachedForm[Form]) take() (Form, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var none Form
	form, made := e.form, e.made
	e.form, e.made, e.err = none, false, errCacheClosed
	return form, made
}

// Close drops every form, and makes Get fail from then on.
func (c *GraphCache[Form]) Close() {
	c.mu.Lock()
	for _, e := range c.entries {
		e.cleanup.Stop()
		c.dropped = append(c.dropped, e)
	}
	c.entries, c.closed = nil, true
	c.mu.Unlock()
	c.Sweep()
}

var errCacheClosed = tensor.Errorf(tensor.FailedPrecondition, "the device is closed; make a new one")
