// Package span finds out whether a result depends on anything that spans the examples of a micro-batch, and so would be
// another for the whole batch.
package span

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// A Watch follows the examples through the ops of a step.
type Watch struct {
	open *watches

	mu       sync.Mutex // guards the rest
	values   map[step.Handle]origin
	intended int    // how many calls of Intend are open
	escape   *Doubt // what Go has learned of the examples together, if anything
	eager    bool   // data has moved onto or off the device, so nothing can be recorded to settle a doubt about the rows
	records  []record
	used     []step.Handle
}

// A record is an op since the escape.
type record struct {
	constant      customdevice.Attrs // nil unless it makes one
	read, results []step.Handle
}

// A Doubt says that Go has learned something of the examples together, and has then made constants that are used.
type Doubt struct {
	Cause     string
	OnlyRows  bool          // all that it has learned is how many there are
	OnlyMeans bool          // all that it has read is means
	Read      digest.Digest // of what it has read
	constants []customdevice.Attrs
}

// An Error names what spans the examples, for a caller that has its own remedy to offer.
type Error struct{ Cause string }

func (e Error) Error() string { return e.Cause }

// watches holds those of a step that have not been stopped.
type watches struct {
	mu  sync.Mutex // guards all; taken before a watch's
	all []*Watch
}

func (*watches) Finish(error) {}

// Start watches the ops of a step from here on. The scope must be that of a Tidy, or of a trace.
func Start(s *step.Scope, fields []step.Handle) *Watch {
	w := &Watch{open: cmp.Or(step.Attach[watches](s), &watches{}), values: map[step.Handle]origin{}}
	for _, field := range fields {
		w.values[field] = origin{examples: true, axis: -rankOf(field)}
	}
	s.Observe(w.observe)
	w.open.mu.Lock()
	defer w.open.mu.Unlock()
	w.open.all = append(w.open.all, w)
	return w
}

// Stop ends the watch.
func (w *Watch) Stop() {
	w.open.mu.Lock()
	w.open.all = slices.DeleteFunc(w.open.all, func(other *Watch) bool { return other == w })
	w.open.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.values, w.records, w.used = nil, nil, nil
}

// watchesOf calls f with each open watch of a step, and its mutex held.
func watchesOf(s *step.Scope, f func(*Watch)) {
	open := step.Attached[watches](s)
	if open == nil {
		return
	}
	open.mu.Lock()
	defer open.mu.Unlock()
	for _, w := range open.all {
		w.mu.Lock()
		f(w)
		w.mu.Unlock()
	}
}

// Intend says that the step's ops are meant to span only the micro-batch, until end is called.
func Intend(s *step.Scope) (end func()) {
	watchesOf(s, func(w *Watch) { w.intended++ })
	return func() { watchesOf(s, func(w *Watch) { w.intended-- }) }
}

// NoteShard says that the step shards data, which on a plain device takes no op of its own.
func NoteShard(s *step.Scope) {
	watchesOf(s, func(w *Watch) { w.eager = true })
}

// NoteRows says that Go is told how many rows x has.
func NoteRows(x step.Handle) {
	watchesOf(x.Scope(), func(w *Watch) {
		if w.values[x].examples && w.intended == 0 && w.escape == nil {
			w.escape = &Doubt{Cause: "parallel.Rows at " + callsite.User(), OnlyRows: true}
		}
	})
}

// NoteMean says that a value is the mean of x.
func NoteMean(x, mean step.Handle) {
	watchesOf(mean.Scope(), func(w *Watch) {
		if o, ok := w.values[mean]; ok {
			o.linear = !w.values[x].alters()
			w.values[mean] = o
		}
	})
}

// NoteRead says that Go has read x, and got t.
func NoteRead(x step.Handle, t *tensor.Tensor) {
	watchesOf(x.Scope(), func(w *Watch) { w.noteRead(w.values[x], t) })
}

func (w *Watch) noteRead(from origin, t *tensor.Tensor) {
	w.eager = true
	if from.spans == "" {
		return
	}
	if w.escape == nil || w.escape.OnlyRows {
		w.escape = &Doubt{Cause: from.spans, OnlyMeans: true}
	}
	w.escape.OnlyMeans = w.escape.OnlyMeans && from.linear
	w.escape.Read = w.escape.Read.Add(digest.Tensor(t))
}

func (w *Watch) observe(e step.Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.values == nil {
		return
	}
	def, _ := customdevice.LookupOp(e.Op) // the step has found it
	w.noteOp(call{def: def, record: catalog.Of(e.Op), attrs: e.Attrs, operands: e.Operands, drawing: e.Drawing}, e.Results, e.Line)
}

func (w *Watch) noteOp(c call, results []step.Handle, line string) {
	w.eager = w.eager || c.def.Foreign
	read := 0
	for i, operand := range c.operands {
		c.from = append(c.from, w.values[operand])
		if c.def.Reads(i) {
			read++
		}
	}
	inherited := c.inherited()
	for i := 0; inherited.examples && i < len(results); i++ {
		o, combines := inherited, c.def.Collective
		if !combines {
			o.axis, combines = c.follow(results[i])
		}
		if combines && w.intended == 0 {
			o.linear = false
			if !inherited.alters() {
				o.spans = c.def.Name + " at " + line
			}
		}
		w.values[results[i]] = o
	}
	if w.escape != nil {
		r := record{read: c.operands[:read], results: results}
		if c.record.MayBeLiteral(ir.Attrs(c.attrs)) && w.intended == 0 && !c.drawing {
			r.constant = c.attrs
		}
		w.records = append(w.records, r)
	}
}

// Use says that a value is part of the result. It does nothing on a nil watch.
func (w *Watch) Use(h step.Handle) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.used = append(w.used, h)
}

// Result names an op over the examples that the used values depend on. If there is none, there may be a doubt.
func (w *Watch) Result() (cause string, _ *Doubt) {
	w.mu.Lock()
	defer w.mu.Unlock()
	needed := map[step.Handle]bool{}
	for _, h := range w.used {
		if from := w.values[h]; from.alters() {
			return from.spans, nil
		}
		needed[h] = true
	}
	var constants []customdevice.Attrs
	for _, r := range slices.Backward(w.records) {
		if !slices.ContainsFunc(r.results, func(h step.Handle) bool { return needed[h] }) {
			continue
		}
		for _, h := range r.read {
			needed[h] = true
		}
		if r.constant != nil {
			constants = append(constants, r.constant)
		}
	}
	if constants == nil || w.escape.OnlyRows && w.eager {
		return "", nil
	}
	doubt := *w.escape
	doubt.constants = constants
	return "", &doubt
}

// SameConstants reports whether the constants of two doubts differ in no more than their lengths.
func (d *Doubt) SameConstants(other *Doubt) bool {
	return other != nil && slices.EqualFunc(d.constants, other.constants, func(a, b customdevice.Attrs) bool {
		return catalog.SameLiteral(ir.Attrs(a), ir.Attrs(b))
	})
}
