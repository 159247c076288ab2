package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

// A setting is what a scope hands on to those derived from it, besides its step.
type setting struct {
	mode   Mode
	part   *part
	region *region
}

// A Mode tells layers such as dropout what a step is for. A scope starts with none, which those layers refuse.
type Mode uint8

// The modes.
const (
	Training Mode = iota + 1
	Inference
)

// In returns the same scope in the given mode.
func (s *Scope) In(mode Mode) *Scope { return s.derive(func(d *setting) { d.mode = mode }) }

// Mode returns the scope's mode, or 0 if it has none.
func (s *Scope) Mode() Mode {
	if !s.valid() {
		return 0
	}
	return s.mode
}

func (s *Scope) derive(change func(*setting)) *Scope {
	if !s.valid() {
		return s
	}
	derived := *s
	change(&derived.setting)
	return &derived
}

// A region collects what is made during a call to Tidy. The step's mutex guards it.
type region struct {
	outer  *region
	values []*value
}

// Tidy calls body, and then releases the handles that were made through body's scope, except those that it returns
// or keeps. Tapes that were started through that scope end. It saves memory in a step that works in stages.
// Under a tape from outside it releases nothing, since the gradient will need it.
func (s *Scope) Tidy(body func(*Scope) []Handle) []Handle {
	if !s.valid() || body == nil {
		s.Fail("Tidy", invalid.Argument("Tidy needs a function"))
		return nil
	}
	st, r := s.step, &region{outer: s.region}
	results := body(s.derive(func(d *setting) { d.region = r }))

	st.mu.Lock()
	defer st.mu.Unlock()
	st.observers = slices.DeleteFunc(slices.Clone(st.observers), func(o observer) bool { return o.region == r })
	returned := map[*value]bool{}
	for _, h := range results {
		returned[h.value] = true
	}
	for _, v := range r.values {
		if returned[v] || len(st.observers) > 0 {
			r.outer.add(v)
		} else if !v.keep {
			st.release(v)
		}
	}
	return results
}

func (r *region) add(v *value) {
	if r != nil {
		r.values = append(r.values, v)
	}
}
