// Package span finds out whether a result depends on anything that spans the examples of a micro-batch, and so would be
// another for the whole batch.
package span

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/ops"
)

var core = bridge.Ops.(interface {
	Observe(*ops.Scope, func(name string, attrs customdevice.Attrs, operands, results []ops.Handle, line string)) (missed func(ops.Handle) bool)
})

// A Watch follows the examples through the ops of a step.
type Watch struct {
	scope *ops.Scope

	mu       sync.Mutex // guards the rest
	values   map[ops.Handle]origin
	intended int    // how many calls of Intend are open
	escape   *Doubt // what Go has learned of the examples together, if anything
	records  []record
	used     []ops.Handle
}

// An origin says what a value has been computed from.
type origin struct {
	examples   bool
	collective string // the first one over the examples, and its line
}

// A record is an op since the escape.
type record struct {
	constant      customdevice.Attrs // nil unless it makes one
	read, results []ops.Handle
}

// A Doubt says that Go has learned something of the examples together, and has then made constants that are used.
type Doubt struct {
	Cause     string
	OnlyRows  bool // all that it has learned is how many there are
	constants []customdevice.Attrs
}

// open holds the watches that have not been stopped, since a handle does not lead to its step.
var open struct {
	mu      sync.RWMutex
	watches []*Watch
}

// Start watches the ops of a step from here on. The scope must be that of a Tidy, or of a trace.
func Start(s *ops.Scope, fields []ops.Handle) *Watch {
	w := &Watch{scope: s, values: map[ops.Handle]origin{}}
	for _, field := range fields {
		w.values[field] = origin{examples: true}
	}
	core.Observe(s, w.observe)
	open.mu.Lock()
	defer open.mu.Unlock()
	open.watches = append(open.watches, w)
	return w
}

// Stop ends the watch.
func (w *Watch) Stop() {
	open.mu.Lock()
	open.watches = slices.DeleteFunc(open.watches, func(other *Watch) bool { return other == w })
	open.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.values, w.records, w.used = nil, nil, nil
}

// eachWatch calls f with each open watch, and its mutex held.
func eachWatch(f func(*Watch)) {
	open.mu.RLock()
	defer open.mu.RUnlock()
	for _, w := range open.watches {
		w.mu.Lock()
		f(w)
		w.mu.Unlock()
	}
}

// Intend says that the step's ops are meant to span only the micro-batch, until end is called.
func Intend(s *ops.Scope) (end func()) {
	add := func(calls int) {
		eachWatch(func(w *Watch) {
			if w.scope.Context() == s.Context() {
				w.intended += calls
			}
		})
	}
	add(1)
	return func() { add(-1) }
}

// NoteRows says that Go is told how many rows x has.
func NoteRows(x ops.Handle) {
	eachWatch(func(w *Watch) {
		if w.values[x].examples && w.intended == 0 && w.escape == nil {
			w.escape = &Doubt{Cause: "parallel.Rows at " + callsite.User(), OnlyRows: true}
		}
	})
}

func (w *Watch) observe(name string, attrs customdevice.Attrs, operands, results []ops.Handle, line string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.values == nil {
		return
	}
	def, err := customdevice.LookupOp(name)
	if err != nil { // a download
		if from := w.values[operands[0]]; from.collective != "" {
			w.escape = &Doubt{Cause: from.collective}
		}
		return
	}
	var from origin
	read := 0
	for i, operand := range operands {
		from.examples = from.examples || w.values[operand].examples
		if def.Reads(i) {
			from.collective = cmp.Or(from.collective, w.values[operand].collective)
			read++
		}
	}
	if def.Collective && from.examples && from.collective == "" && w.intended == 0 {
		from.collective = name + " at " + line
	}
	for i := 0; from.examples && i < len(results); i++ {
		w.values[results[i]] = from
	}
	if w.escape != nil {
		r := record{read: operands[:read], results: results}
		if attrs["value"] != nil && w.intended == 0 {
			r.constant = attrs
		}
		w.records = append(w.records, r)
	}
}

// Use says that a value is part of the result. It does nothing on a nil watch.
func (w *Watch) Use(h ops.Handle) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.used = append(w.used, h)
}

// Result names a collective over the examples that the used values depend on. If there is none, there may be a doubt.
func (w *Watch) Result() (collective string, _ *Doubt) {
	w.mu.Lock()
	defer w.mu.Unlock()
	needed := map[ops.Handle]bool{}
	for _, h := range w.used {
		if from := w.values[h]; from.collective != "" {
			return from.collective, nil
		}
		needed[h] = true
	}
	var constants []customdevice.Attrs
	for _, r := range slices.Backward(w.records) {
		if !slices.ContainsFunc(r.results, func(h ops.Handle) bool { return needed[h] }) {
			continue
		}
		for _, h := range r.read {
			needed[h] = true
		}
		if r.constant != nil {
			constants = append(constants, r.constant)
		}
	}
	if constants == nil {
		return "", nil
	}
	return "", &Doubt{w.escape.Cause, w.escape.OnlyRows, constants}
}

// SameConstants reports whether the constants of two doubts differ in no more than their lengths.
func (d *Doubt) SameConstants(other *Doubt) bool {
	return other != nil && slices.EqualFunc(d.constants, other.constants, func(a, b customdevice.Attrs) bool {
		x, y := a.Tensor("value").Bytes(), b.Tensor("value").Bytes()
		common := min(len(x), len(y))
		return bytes.Equal(x[:common], y[:common]) && math.Float64bits(a.Float("value")) == math.Float64bits(b.Float("value"))
	})
}
