package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A value that a segment has made is evicted when the segment ends: its buffer is freed, and its handle stays good.
// Whatever needs the buffer restores it, by sending the op that made it to the device again. Go code never runs twice, and
// neither does an op that has an effect or waits for other replicas. Observers hear of none of this, so a gradient has the
// same ops, in the same order, with and without segments.

// A Segment is one call of [Scope.Recompute].
type Segment struct {
	Outer *Segment // never changes

	// The step's mutex guards these.
	values []*value // that it, or one within it, has made and has not evicted; until it ends
	visits int      // calls of Revisit that are under way
}

// within reports whether the segment is other, or lies in it. All lie in nil.
func (g *Segment) within(other *Segment) bool {
	for g != nil && g != other {
		g = g.Outer
	}
	return g == other
}

// A recipe is an op that can be run again.
type recipe struct {
	op                driver.Op
	target            *target
	line              string
	operands, results []Handle
}

// An origin says how to restore a value. The mutex of the value's step guards it.
type origin struct {
	recipe  *recipe
	evictor *Segment // the first to evict it, or nil

	transient bool // the step's window evicts it, and no segment
}

// recomputable reports whether an op gives the same results when it is run again, on any of the replicas, and does nothing
// else. A constant's tensor may have changed by then.
func (op *resolved) recomputable() bool {
	def, record := op.def, op.record
	return (def.Pure || def.JointlyPure) && !def.Collective && !def.Foreign && !record.ForeignResults &&
		record.Effect != catalog.Notice && def.Name != customdevice.OpConst
}

// remember notes the op that has just run in st.op. It needs the mutex.
func (s *Scope) remember(line string, operands, results []Handle) {
	r := &recipe{s.step.op, s.target, line, slices.Concat(operands), slices.Concat(results)}
	for _, h := range results {
		h.value.origin = &origin{recipe: r}
		s.segment.values = append(s.segment.values, h.value)
	}
}

// Recompute calls body, and evicts the values that it has made and neither returns nor keeps.
func (s *Scope) Recompute(body func(*Scope) []Handle) []Handle {
	if !s.Valid() || body == nil {
		s.Fail("Recompute", invalid.Argument("Recompute needs a function"))
		return nil
	}
	if !s.Observed() { // no backward pass will come
		return body(s)
	}
	return s.inSegment(body)
}

func (s *Scope) inSegment(body func(*Scope) []Handle) []Handle {
	inner := *s
	inner.segment = &Segment{Outer: s.segment}
	results := body(&inner)
	s.step.endSegment(inner.segment, results)
	return results
}

// Revisit is Recompute for the backward pass through a segment. What it restores of that segment stays until it ends.
func (s *Scope) Revisit(g *Segment, body func(*Scope) []Handle) {
	s.inSegment(func(s *Scope) []Handle {
		s.step.addVisits(g, 1)
		defer s.step.addVisits(g, -1)
		return body(s)
	})
}

func (st *step) addVisits(g *Segment, n int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	g.visits += n
}

func (st *step) endSegment(g *Segment, results []Handle) {
	st.mu.Lock()
	defer st.mu.Unlock()
	returned := map[*value]bool{}
	for _, h := range results {
		returned[h.value] = true
	}
	for _, v := range g.values {
		if !returned[v] {
			st.evict(v, g)
		} else if g.Outer != nil {
			g.Outer.values = append(g.Outer.values, v)
		}
	}
	g.values = nil
	st.evictRestored(0, func(*Segment) bool { return true })
}

// evict leaves a value alone if somebody is using its buffer, or has released what it would be restored from.
func (st *step) evict(v *value, by *Segment) {
	released := func(h Handle) bool { return h.value.released.Load() }
	if v.origin == nil || v.buffer == nil || v.references.Load() != 1 || slices.ContainsFunc(v.origin.recipe.operands, released) {
		return
	}
	v.target.whole.Free(v.buffer)
	v.buffer, v.origin.evictor = nil, by
	st.evictions++
}

// evictRestored evicts again those of the latest restored values whose segment is chosen, and is not being revisited.
func (st *step) evictRestored(first int, chosen func(*Segment) bool) {
	rest := slices.DeleteFunc(st.restored[first:], func(v *value) bool {
		if v.origin == nil {
			return true
		}
		g := v.origin.evictor
		if g.visits > 0 || !chosen(g) {
			return false
		}
		st.evict(v, g)
		return true
	})
	st.restored = st.restored[:first+len(rest)]
}

// restore gives a value its buffer back if it is the step's own, and has been evicted. It needs the mutex.
func (st *step) restore(v *value) error {
	if v.step != st || v.origin == nil || v.buffer != nil {
		return nil
	}
	if err := st.usable(); err != nil {
		return err
	}
	if v.origin.transient {
		st.makeRoomFor(v)
	}
	r, own, first := v.origin.recipe, v.origin.evictor, len(st.restored)
	if err := st.recompute(r); err != nil {
		return err
	}
	// If v is the result of an inner segment, the rest of that is not needed until the backward pass gets there.
	inner := func(g *Segment) bool { return g != own && g.within(own) }
	fromInner := func(h Handle) bool {
		return h.value.step == st && h.value.origin != nil && inner(h.value.origin.evictor)
	}
	if slices.ContainsFunc(r.operands, fromInner) {
		st.evictRestored(first, inner)
	}
	return nil
}

// recompute runs a recipe's op, and gives the buffers to those of its results that lack one.
func (st *step) recompute(r *recipe) error {
	operands := make([]customdevice.Buffer, len(r.operands))
	for i, h := range r.operands {
		if h.value.released.Load() || !h.value.hold() {
			return st.reject(r.target, r.op.Name, r.line, errNotRecomputable)
		}
		defer h.value.drop()
		if err := st.restore(h.value); err != nil {
			return err
		}
		operands[i] = st.bufferOf(h)
	}
	if st.trace != nil {
		st.trace.recorder.MarkRecomputed(st.evictions)
	}
	buffers, err := r.target.whole.Run(st.ctx, st.nextSite(r.target, r.line, false), &r.op, operands)
	if err != nil {
		return st.fail(err)
	}
	for i, b := range buffers {
		switch v := r.results[i].value; {
		case v.origin == nil || v.buffer != nil:
			r.target.whole.Free(b)
		case v.origin.transient:
			v.buffer, st.window.resident = b, append(st.window.resident, v)
		default:
			v.buffer, st.restored = b, append(st.restored, v)
		}
	}
	return nil
}

var errNotRecomputable = invalid.Argument("the op cannot be recomputed, since an operand has been released; keep the inputs of Recompute until its gradients have been taken")

// pin restores a value for good. It needs the mutex, and leaves any failure with the step.
func (st *step) pin(v *value) {
	if v != nil && v.step == st && st.restore(v) == nil {
		v.origin = nil
	}
}
