package worker

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// valueOverhead is charged for each value and graph node, and laneOverhead for each lane's queue.
const valueOverhead, laneOverhead = 512, 1 << 20

// A session is all that a worker has of one client. One goroutine takes its requests in order, and never waits for a
// device: so a cancellation always gets through.
type session struct {
	*Worker
	ctx       context.Context
	end       context.CancelCauseFunc
	running   sync.WaitGroup
	outbox    *transport.Outbox[*protocol.Reply]
	client    string
	silence   time.Duration // the client's timeout
	redefines bool          // the client sends a graph again if it is asked to
	office    *mailbox.Router

	// These are the session's goroutine's alone.
	graphs     map[uint64]*definition
	stall      *stall               // nil unless a graph is missing
	refused    map[uint64]bool      // lanes
	assemblies map[uint64]*assembly // by group

	mu     sync.Mutex // guards the fields below
	lanes  map[uint64]*workLane
	values map[uint64]*value
	links  map[string]*link // to other workers, by identity
}

func (w *Worker) newSession(ctx context.Context) *session {
	s := &session{
		Worker: w, outbox: transport.NewOutbox[*protocol.Reply](), graphs: map[uint64]*definition{}, refused: map[uint64]bool{}, assemblies: map[uint64]*assembly{},
		lanes: map[uint64]*workLane{}, values: map[uint64]*value{}, links: map[string]*link{},
	}
	s.ctx, s.end = context.WithCancelCause(ctx)
	return s
}

// serve returns when the client has gone or has broken the protocol, with all its things freed.
func (s *session) serve(receive func() (*protocol.Requests, error), send func(*protocol.Replies) error) (err error) {
	defer s.close()
	defer guard.Recover(&err)
	requests, heard, patience := receiving(s.ctx, s.end, receive), func() {}, time.After(s.config.Transport.Timeout)
	for {
		select {
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-patience:
			return invalid.Argument("the client has not said hello")
		case batch := <-requests:
			heard()
			for _, request := range batch.GetAll() {
				if request == transport.Oversized {
					err = tensor.Errorf(tensor.ResourceExhausted, "a message may have %d fields", wire.MaxFields)
				} else if s.office != nil {
					err = s.take(request)
				} else if err = s.greet(request); err == nil {
					heard, patience = transport.Watch(s.ctx, s.silence, &s.running, s.giveUp), nil
					go func() { // a send that is stuck ends only with the handler
						s.end(transport.FromStatus(s.outbox.Run(s.ctx, s.silence, func(batch []*protocol.Reply) error { return send(&protocol.Replies{All: batch}) })))
					}()
				}
				if err != nil {
					return err
				}
			}
			s.outbox.WaitBelow(wire.MaxMessageBytes, s.ctx.Done(), nil) // a client that does not read is not read
		}
	}
}

func (s *session) giveUp(error) {
	s.end(tensor.Errorf(tensor.Unavailable, "it has dropped this client, which was silent or suspended for %v", s.silence))
}

func (s *session) greet(request *protocol.Request) error {
	hello := request.GetHello()
	if err := wire.CheckHello(hello); err != nil {
		return err
	}
	if s.silence = time.Duration(hello.TimeoutNanos); s.silence < wire.MinTimeout || s.silence > wire.MaxTimeout || len(hello.Identity) == 0 || len(hello.Identity) > 64 {
		return invalid.Argument("a hello needs an identity, and a timeout from %v to %v", wire.MinTimeout, wire.MaxTimeout)
	}
	s.Worker.mu.Lock()
	defer s.Worker.mu.Unlock()
	s.client, s.office = string(hello.Identity), mailbox.NewRouter(s.memory)
	if others := s.sessions[s.client]; len(others) > 0 {
		s.office = others[0].office
	}
	s.sessions[s.client] = append(slices.Clip(s.sessions[s.client]), s)
	s.redefines = hello.Redefines
	answer := &protocol.Hello{
		Version: wire.Version, Identity: []byte(s.identity), Ops: wire.OpHashes(),
		Kernels: kernelsOf(s.devices), Arithmetic: arithmetic.Revision, Redefines: true, GroupsByPlace: true,
	}
	for _, d := range s.devices {
		answer.Devices = append(answer.Devices, d.Name().Short())
	}
	if s.config.EditHello != nil {
		s.config.EditHello(answer)
	}
	s.outbox.Put(&protocol.Reply{Ticket: request.Ticket, Hello: answer})
	return nil
}

// handle returns an error only if the client has broken the protocol. A call that cannot be made fails its lane.
func (s *session) handle(request *protocol.Request) error {
	reply := &protocol.Reply{Ticket: request.GetTicket()}
	switch kind := request.GetKind().(type) {
	case *protocol.Request_Open:
		return s.open(request.Lane, kind.Open)
	case *protocol.Request_Free:
		s.free(kind.Free)
		return nil
	case *protocol.Request_Define:
		return s.define(kind.Define)
	case *protocol.Request_Forget:
		s.forget(kind.Forget)
		return nil
	case *protocol.Request_Letter:
		return s.office.Deliver(kind.Letter)
	case *protocol.Request_Ping:
	case *protocol.Request_Describe:
		t, err := s.shelf.get(kind.Describe)
		reply.Type, reply.Failure = wire.EncodeType(customdevice.TypeOf(t), 1), wire.EncodeFailure(err)
	case *protocol.Request_Withdraw:
		_, err := s.shelf.get(kind.Withdraw)
		reply.Failure = wire.EncodeFailure(cmp.Or(err, s.shelf.set(kind.Withdraw, nil)))
	default:
		return s.onLane(request)
	}
	s.outbox.Put(reply)
	return nil
}

func (s *session) close() {
	s.end(nil)
	s.mu.Lock()
	lanes := slices.Collect(maps.Values(s.lanes))
	s.mu.Unlock()
	var finishing sync.WaitGroup
	for _, l := range lanes {
		finishing.Go(func() {
			l.calls.Wait()
			_ = l.finish() // nobody is left to tell
		})
	}
	finishing.Wait()
	s.mu.Lock() // after which nothing more starts running
	ids := slices.Collect(maps.Keys(s.values))
	s.mu.Unlock()
	s.running.Wait()
	for _, id := range ids {
		s.free(id)
	}
	for id := range s.graphs {
		s.forget(id)
	}
	if s.office == nil {
		return
	}
	s.Worker.mu.Lock()
	defer s.Worker.mu.Unlock()
	if s.sessions[s.client] = slices.DeleteFunc(slices.Clone(s.sessions[s.client]), func(other *session) bool { return other == s }); len(s.sessions[s.client]) == 0 {
		delete(s.sessions, s.client)
		s.office.Close()
	}
}
