package worker

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// A session is all that a worker has of one client. One goroutine, the session's, takes its requests in order and never
// waits for a device: so a cancellation always gets through. Others receive, send, answer the calls that wait, and run
// the links.
type session struct {
	worker  *Worker
	ctx     context.Context // its cause is why the session has ended
	end     context.CancelCauseFunc
	running sync.WaitGroup // the goroutines of the watchdog and the links, which close waits for
	outbox  *transport.Outbox[*protocol.Reply]

	// The handshake sets these before another goroutine can find the session.
	client            string          // its identity
	timeout           time.Duration   // the client's, for silence
	redefines         bool            // the client sends a graph again if it is asked to
	collectiveVersion uint32          // the latest version of the collectives' messages that it has offered
	router            *mailbox.Router // shared by the client's sessions; nil until the handshake

	// Only the session's goroutine uses these.
	graphs        map[uint64]*graphEntry
	stall         *stall                   // nil unless a graph is missing
	refused       map[uint64]bool          // the lanes beyond the limit, until the client ends them
	pendingGroups map[uint64]*pendingGroup // by id

	mu     sync.Mutex // guards the fields below, and each value's refs
	lanes  map[uint64]*lane
	values map[uint64]*value
	links  map[string]*link // to other workers, by identity
}

func (w *Worker) newSession(ctx context.Context) *session {
	s := &session{
		worker: w, outbox: transport.NewOutbox[*protocol.Reply](), graphs: map[uint64]*graphEntry{}, refused: map[uint64]bool{}, pendingGroups: map[uint64]*pendingGroup{},
		lanes: map[uint64]*lane{}, values: map[uint64]*value{}, links: map[string]*link{},
	}
	s.ctx, s.end = context.WithCancelCause(ctx)
	return s
}

// serve returns when the client has gone or has broken the protocol, with all its things freed.
func (s *session) serve(receive func() (*protocol.Requests, error), send func(*protocol.Replies) error) (err error) {
	defer s.close()
	defer guard.Recover(&err)
	requests := receiveAll(s.ctx, s.end, receive)
	helloDeadline := time.After(s.worker.config.Transport.Timeout)
	heard := func() {}
	for {
		var batch *protocol.Requests
		select {
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-helloDeadline:
			return invalid.Argument("the client has not said hello")
		case batch = <-requests:
		}
		heard()
		for _, request := range batch.GetAll() {
			switch {
			case request == transport.Oversized:
				return tensor.Errorf(tensor.ResourceExhausted, "a message may have %d fields", wire.MaxFields)
			case s.router == nil:
				if err := s.handshake(request); err != nil {
					return err
				}
				helloDeadline = nil
				heard = liveness.Watch(s.ctx, s.timeout, &s.running, s.giveUp)
				go s.sendAll(send) // not waited for, since a send that is stuck ends only with the handler
			default:
				if err := s.dispatch(request); err != nil {
					return err
				}
			}
		}
		s.outbox.WaitBelow(wire.MaxMessageBytes, s.ctx.Done(), nil) // a client that does not read is not read
	}
}

// receiveAll calls receive on a goroutine of its own, since only the end of a stream's handler can interrupt that.
func receiveAll(ctx context.Context, end context.CancelCauseFunc, receive func() (*protocol.Requests, error)) <-chan *protocol.Requests {
	messages := make(chan *protocol.Requests)
	go func() {
		for {
			m, err := receive()
			if err != nil {
				end(transport.FromStatus(err))
				return
			}
			select {
			case messages <- m:
			case <-ctx.Done():
				return
			}
		}
	}()
	return messages
}

func (s *session) sendAll(send func(*protocol.Replies) error) {
	err := s.outbox.Run(s.ctx, s.timeout, func(batch []*protocol.Reply) error { return send(&protocol.Replies{All: batch}) })
	s.end(transport.FromStatus(err))
}

func (s *session) giveUp(error) {
	s.end(tensor.Errorf(tensor.Unavailable, "it has dropped this client, which was silent or suspended for %v", s.timeout))
}

// close frees all that the client has. It runs on the session's goroutine, once that takes no more requests.
func (s *session) close() {
	s.end(nil)
	s.mu.Lock()
	lanes := slices.Collect(maps.Values(s.lanes))
	s.mu.Unlock()
	var finishing sync.WaitGroup
	for _, l := range lanes {
		finishing.Go(func() {
			l.answering.Wait()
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
	if s.router != nil {
		s.unregister()
	}
}
