package worker

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// maxLinks bounds a session's links, and so the places of a group.
const maxLinks = 1024

// A link carries one client's letters from this worker to another. Its goroutines are the session's to wait for. Once it
// is broken it stays so, and leaves the session's table, so that the next group makes a new one.
type link struct {
	ctx    context.Context // its cause is why the link is broken
	outbox *transport.Outbox[*protocol.Letter]
}

// routeTo returns how letters reach a place: this worker, the client, or another worker.
func (s *session) routeTo(place *protocol.Place) mailbox.Sender {
	switch string(place.GetIdentity()) {
	case s.worker.identity:
		return func(_ context.Context, l *protocol.Letter) error { return s.router.Deliver(l) }
	case s.client:
		return func(ctx context.Context, l *protocol.Letter) error {
			if !s.outbox.WaitForRoom(ctx.Done(), s.ctx.Done()) {
				return cmp.Or(ctx.Err(), context.Cause(s.ctx))
			}
			s.outbox.Put(&protocol.Reply{Letter: l})
			return nil
		}
	}
	to := s.linkTo(place)
	return func(ctx context.Context, l *protocol.Letter) error {
		if !to.outbox.WaitForRoom(ctx.Done(), to.ctx.Done()) || to.ctx.Err() != nil {
			return cmp.Or(context.Cause(to.ctx), ctx.Err())
		}
		to.outbox.Put(l)
		return nil
	}
}

// linkTo returns the link to a worker, which it makes anew if it is broken.
func (s *session) linkTo(place *protocol.Place) *link {
	identity := string(place.GetIdentity())
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.links[identity]; l != nil {
		return l
	}
	ctx, end := context.WithCancelCause(s.ctx)
	l := &link{ctx, transport.NewOutbox[*protocol.Letter]()}
	if len(s.links) >= maxLinks {
		end(tensor.Errorf(tensor.ResourceExhausted, "a client may link a worker to %d others", maxLinks))
		return l
	}
	s.links[identity] = l
	s.router.MarkLost(identity, nil)
	l.outbox.Put(&protocol.Letter{Client: []byte(s.client), Sender: []byte(s.worker.identity), Addressee: place.GetIdentity()})
	broken := func(err error) {
		end(transport.Unreachable(fmt.Sprintf("the worker at %s, called by its peer,", place.GetAddress()), err))
	}
	heard := liveness.Watch(ctx, 2*s.timeout, &s.running, broken) // so that the client is the first to notice
	s.running.Go(func() {
		err := s.runLink(l, place.GetAddress(), heard)
		broken(err)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.links, identity)
		s.router.MarkLost(identity, context.Cause(ctx))
	})
	return l
}

// runLink returns why the link has ended.
func (s *session) runLink(l *link, address string, heard func()) error {
	ctx, connection, err := s.worker.config.Transport.DialPeer(l.ctx, address)
	if err != nil {
		return err
	}
	defer connection.Close() //nolint:errcheck // the link is over
	stream, err := protocol.NewWorkerClient(connection).Exchange(ctx)
	if err != nil {
		return transport.FromStatus(err)
	}
	s.running.Go(func() { // if it fails, receiving says why
		_ = l.outbox.Run(ctx, s.timeout, func(batch []*protocol.Letter) error {
			if len(batch) == 0 {
				return stream.Send(&protocol.Letter{})
			}
			for _, letter := range batch {
				if err := stream.Send(letter); err != nil {
					return err
				}
			}
			return nil
		})
	})
	for {
		if _, err := stream.Recv(); err != nil {
			return transport.FromStatus(err)
		}
		heard()
	}
}

// serveLink takes the letters of another worker's link, and shows it that this one is alive. A letter of no group is the
// other's heartbeat.
func (s *session) serveLink(stream protocol.Worker_ExchangeServer, sender string) (err error) {
	ctx, end := context.WithCancelCause(stream.Context())
	var watching sync.WaitGroup
	defer func() {
		end(nil)
		watching.Wait()
		if s.ctx.Err() == nil {
			s.router.MarkLostForOpen(sender, transport.Unreachable("its link", err))
		}
	}()
	heard := liveness.Watch(ctx, 2*s.timeout, &watching, end)
	go func() { // only the end of the handler can interrupt a receive
		for ctx.Err() == nil {
			l, err := stream.Recv()
			heard()
			if err == nil && l.Group != 0 {
				err = s.router.Deliver(l)
			}
			if err != nil {
				end(transport.FromStatus(err))
			}
		}
	}()
	heartbeat := time.NewTicker(liveness.HeartbeatInterval(s.timeout))
	defer heartbeat.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.ctx.Done():
			return tensor.Errorf(tensor.Unavailable, "the worker has lost the client")
		case <-heartbeat.C:
			err = stream.Send(&protocol.Letter{})
		}
	}
	return err
}
