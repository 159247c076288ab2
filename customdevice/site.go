package customdevice

import (
	"context"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
)

// A Site says where a call belongs.
type Site struct {
	Step *Step

	// Lane names one ordered sequence of calls within the step. A device that queues keeps each lane's order, and
	// never lets one lane hold up another: they may be waiting for each other in a collective.
	Lane uint64

	// Replica is the index, among Replicas, of the leaf that receives the call, or of the first leaf beneath it.
	Replica, Replicas int

	// Group is where the replicas meet in collectives, each as the member of rank Replica.
	// It is nil outside a parallel device.
	Group *collective.Group

	// Index is the call's position in the step, and Line the line of the user's program that made it.
	Index int
	Line  string
	// Inferred says that the program named no device for the op, which runs here because its operands are here.
	Inferred bool
	// Signature is set on a collective whose replicas run in several processes, each of which has inferred the op's types
	// by itself. It is an opaque description of those types. A kernel should pass it to [collective.WithLabel], so that
	// processes which disagree get an error.
	Signature string

	// Timer may be set on the op Call by a wrapper that times ops, such as a logging device. A device that runs the graph
	// itself should report to it as the nodes finish, and may ignore it if it cannot tell when they do.
	Timer NodeTimer
}

// A NodeTimer is told when the nodes of a graph finish, so that it can time them although the graph runs as a whole.
type NodeTimer interface {
	// Ran reports that the nodes of g with the given indices have just finished together, as a fused group does. Beneath a
	// parallel device it is called concurrently.
	Ran(g *Graph, nodes ...int)
}

// Comm returns the replica's member of the group, for the kernel of a collective. A plain device gets a group of one.
func (s Site) Comm() (*collective.Comm, error) { return s.ir().Comm() }

func (s Site) ir() ir.Site {
	return ir.Site{Replica: s.Replica, Replicas: s.Replicas, Group: s.Group, Index: s.Index, Line: s.Line, Signature: s.Signature}
}

// A Step is a unit of work that succeeds or fails as a whole. Package ops makes one for each Run.
type Step struct {
	id     uint64
	ctx    context.Context
	cancel context.CancelCauseFunc
	cause  atomic.Pointer[error]
	team   cores.Team
}

var lastStep, lastLane atomic.Uint64

// NewStep starts a step, and returns the context for its calls. The caller must call [Step.End].
func NewStep(ctx context.Context) (context.Context, *Step) {
	s := &Step{id: lastStep.Add(1)}
	s.ctx, s.cancel = context.WithCancelCause(cores.WithTeam(ctx, &s.team))
	return s.ctx, s
}

// ID tells the step from all others in the process.
func (s *Step) ID() uint64 { return s.id }

// Context returns the context that [NewStep] did.
func (s *Step) Context() context.Context { return s.ctx }

// NewLane returns the site of a new lane of the step, for one replica.
func (s *Step) NewLane() Site { return Site{Step: s, Lane: lastLane.Add(1), Replicas: 1} }

// Fail cancels the step's context, unless it has ended already. A device that queues calls it as soon as a queued
// call fails, so that no sibling goes on waiting for that call.
func (s *Step) Fail(cause error) {
	if cause != nil && s.ctx.Err() == nil && s.cause.CompareAndSwap(nil, &cause) {
		s.cancel(cause)
	}
}

// Err returns the step's first failure, or why its context ended, or nil.
func (s *Step) Err() error {
	if cause := s.cause.Load(); cause != nil {
		return *cause
	}
	if s.ctx.Err() != nil {
		return cancellation.Error(s.ctx)
	}
	return nil
}

// End releases the step's context and ends the goroutines that helped its kernels, once every lane has been waited for.
func (s *Step) End() {
	s.cancel(nil)
	s.team.End()
}

var errNoStep = invalid.Argument("the site has no step; get sites from customdevice.NewStep and Step.NewLane")
