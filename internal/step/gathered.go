package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
)

// The whole of a sharded value is transient: it is gathered when an op needs it, evicted once others have been, and gathered
// again if it is needed again, as in the backward pass. So is a large value that follows from those alone, as a transposed weight does.
// This is the machinery of segments, but all replicas must come to the same ops in the same order.

// windowBytes is how much that is transient stays, besides the operands of the op at hand. Within it, the weights of a
// recurrent layer are gathered once for all positions.
const windowBytes = 16 << 20

// leastTransientBytes is the size from which a result is worth evicting, at the price of gathering its operands again.
const leastTransientBytes = 16 << 10

// A window holds a step's transient values. The step's mutex guards it.
type window struct {
	wholes   map[*value]Handle // by their sharded values, with which they are released
	resident []*value          // oldest first; some may have been evicted, pinned or released since
	// dependents has, for each value that is or was transient, those that would be restored from it.
	dependents map[*value][]*value
}

// wholes returns the operands with the whole of each that is sharded. A graph may have been traced for the parts.
func (s *Scope) wholes(op *resolved, attrs customdevice.Attrs, operands []Handle, line string) []Handle {
	var inputs []customdevice.Type
	if graph := (&customdevice.Op{Name: op.def.Name, Attrs: attrs}).Graph(); graph != nil {
		inputs = graph.Inputs()
	}
	operands = slices.Clone(operands)
	for i, h := range operands {
		if h.Sharded() && (i >= len(inputs) || inputs[i].Kind == customdevice.Mirrored) {
			operands[i] = s.wholeOf(h, line)
		}
	}
	return operands
}

// wholeOf returns a value that is evicted from the start.
func (s *Scope) wholeOf(h Handle, line string) Handle {
	st, home, parts := s.step, s.On(h.Device()), h
	home.region, home.segment = nil, nil
	if h.value.step != st && !st.hasWhole(h) { // its own step knows nothing of this one, and may release it at any time
		parts = home.PartsOf(h)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return Handle{&value{err: err}}
	}
	if known, ok := st.window.wholes[h.value]; ok {
		return known
	}
	r := &recipe{target: home.target, line: line, operands: []Handle{parts}}
	op := builtIn["AllGather"]
	if fill := h.value.sharding.fill; fill != nil {
		op, r.op.Attrs, r.operands = builtIn["Fill"], fill, nil
	}
	r.op.Name, r.op.Record, r.op.Results = op.def.Name, op.record, []customdevice.Type{h.Type()}
	whole := home.adopt(nil, h.Type(), line)
	r.results, whole.value.origin = []Handle{whole}, &origin{recipe: r, transient: true}
	if j := home.target.joint; j != nil {
		j.derive(op.def, r.op.Op, r.operands, r.results)
	}
	if st.window.wholes == nil {
		st.window.wholes, st.window.dependents = map[*value]Handle{}, map[*value][]*value{}
	}
	st.window.wholes[h.value] = whole
	return whole
}

func (st *step) hasWhole(h Handle) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	return !st.window.wholes[h.value].IsZero()
}

// The functions below need the mutex.

// forgetWhole is for a sharded value that is about to be released.
func (st *step) forgetWhole(v *value) {
	if whole, ok := st.window.wholes[v]; ok {
		delete(st.window.wholes, v)
		st.release(whole.value)
	}
}

// areTransient reports whether there are some values, and all are the step's and transient.
func (st *step) areTransient(handles []Handle) bool {
	return len(handles) > 0 && !slices.ContainsFunc(handles, func(h Handle) bool {
		return h.value.step != st || h.value.origin == nil || !h.value.origin.transient
	})
}

func isLarge(h Handle) bool { return h.value.bytes() >= leastTransientBytes }

func (v *value) bytes() int { return v.typ.Len(1) * v.typ.DType.Size() }

// rememberTransient notes the op that has just run in st.op.
func (s *Scope) rememberTransient(line string, operands, results []Handle) {
	r := &recipe{s.step.op, s.target, line, slices.Concat(operands), slices.Concat(results)}
	dependents := s.step.window.dependents
	for _, h := range results {
		h.value.origin = &origin{recipe: r, transient: true}
		s.step.window.resident = append(s.step.window.resident, h.value)
		for _, operand := range operands {
			dependents[operand.value] = append(dependents[operand.value], h.value)
		}
	}
}

// pinDependents is for a value that is about to be released, after which they could not be restored.
func (st *step) pinDependents(v *value) {
	for _, dependent := range st.window.dependents[v] {
		st.pin(dependent)
	}
	delete(st.window.dependents, v)
}

// gathersToRestore reports whether a value is evicted, and restoring it would be a collective.
func (st *step) gathersToRestore(v *value, seen map[*value]bool) bool {
	if v.step != st || v.origin == nil || v.buffer != nil || seen[v] {
		return false
	}
	seen[v] = true
	return v.origin.transient || slices.ContainsFunc(v.origin.recipe.operands, func(h Handle) bool { return st.gathersToRestore(h.value, seen) })
}

// releaseTransient takes values in the order in which they were made, and goes backward so that none has to be pinned.
func (st *step) releaseTransient(values []*value) {
	for _, v := range slices.Backward(values) {
		if v.origin != nil && v.origin.transient {
			st.release(v)
		}
	}
}

// makeRoomFor evicts the oldest transient values, until the window has room for another.
func (st *step) makeRoomFor(next *value) {
	isGone := func(v *value) bool { return v.origin == nil || v.buffer == nil }
	resident, bytes := slices.DeleteFunc(st.window.resident, isGone), next.bytes()
	for _, v := range slices.Backward(resident) {
		bytes += v.bytes()
		if bytes > windowBytes {
			st.evict(v, nil)
		}
	}
	st.window.resident = slices.DeleteFunc(resident, isGone)
}
