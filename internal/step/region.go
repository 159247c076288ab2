package step

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

// A region collects what is made during a call to Tidy. The step's mutex guards it.
type region struct {
	outer  *region
	values []*value
}

// Tidy calls body, and releases the handles that it has made and neither returns nor keeps.
func (s *Scope) Tidy(body func(*Scope) []Handle) []Handle {
	if !s.Valid() || body == nil {
		s.Fail("Tidy", invalid.Argument("Tidy needs a function"))
		return nil
	}
	st, r := s.step, &region{outer: s.region}
	inner := *s
	inner.region = r
	results := body(&inner)

	st.mu.Lock()
	defer st.mu.Unlock()
	st.observers = slices.DeleteFunc(slices.Clone(st.observers), func(o observer) bool { return o.region == r })
	returned := map[*value]bool{}
	for _, h := range results {
		returned[h.value] = true
		if len(st.observers) == 0 { // what it would be restored from may go now
			st.pin(h.value)
		}
	}
	if len(st.observers) == 0 && len(st.window.dependents) > 0 {
		st.releaseTransient(r.values)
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
