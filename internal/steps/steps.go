// Package steps lets other packages keep state for the length of a step.
package steps

import (
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/ops"
)

// A Participant holds such state, as variables do for their pending assignments.
type Participant = interface {
	// Finish is called once, with the step's outcome, which it cannot change. Kept handles are ready for use.
	Finish(err error)
}

// A Preparer is a participant that may refuse the step.
type Preparer interface {
	Participant
	// Prepare is called before Finish, if the step has not failed and before other processes hear of that. If it
	// returns nil it must be able to commit, and has passed write each value that it would give to a variable.
	Prepare(write func(variable string, value ops.Handle)) error
}

var core = bridge.Ops.(interface {
	Attach(s *ops.Scope, is func(Participant) bool, create func() Participant) Participant
})

// Attach returns the step's participant of type *P, which starts as a zero P, or nil if the step is over.
func Attach[P any, PP interface {
	*P
	Participant
}](s *ops.Scope) *P {
	p, _ := core.Attach(s, func(p Participant) bool { _, is := p.(PP); return is }, func() Participant { return PP(new(P)) }).(PP)
	return p
}
