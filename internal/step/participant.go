package step

// A Participant keeps state for the length of a step, as variables do for their pending assignments.
type Participant interface {
	// Finish is called once, with the step's outcome, which it cannot change. Kept handles are ready for use.
	Finish(err error)
}

// A Preparer is a participant that may refuse the step.
type Preparer interface {
	Participant
	// Prepare is called before Finish, if the step has not failed and before other processes hear of that. If it
	// returns nil it must be able to commit, and has passed write each value that it would give to a variable.
	Prepare(write func(variable string, value Handle)) error
}

type participant[P any] interface {
	*P
	Participant
}

// Attach returns the step's participant of type *P, which starts as a zero P, or nil if the step is over.
func Attach[P any, PP participant[P]](s *Scope) *P { return attached[P, PP](s, true) }

// Attached is [Attach], but returns nil where that would start one.
func Attached[P any, PP participant[P]](s *Scope) *P { return attached[P, PP](s, false) }

func attached[P any, PP participant[P]](s *Scope, start bool) *P {
	if !s.Valid() {
		return nil
	}
	st := s.step
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.ended.Load() {
		return nil
	}
	for _, other := range st.participants {
		if p, ok := other.(PP); ok {
			return p
		}
	}
	if !start {
		return nil
	}
	p := new(P)
	st.participants = append(st.participants, PP(p))
	return p
}
