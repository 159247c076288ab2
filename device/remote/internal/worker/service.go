package worker

import (
	"time"

	"google.golang.org/grpc/peer"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/tensor"
)

// A service is the gRPC face of a worker. Each stream has its own goroutine, which runs one of these methods.
type service struct {
	protocol.UnimplementedWorkerServer
	worker *Worker
}

// Session serves one client until it has gone.
func (s *service) Session(stream protocol.Worker_SessionServer) error {
	w := s.worker
	w.mu.Lock()
	w.clients++
	clients := w.clients
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.clients--
	}()
	if clients > w.config.MaxClients {
		return transport.ToStatus(tensor.Errorf(tensor.ResourceExhausted, "the worker has its limit of %d clients; wait for one to leave, or raise that", w.config.MaxClients))
	}
	log := w.config.Logger
	if from, ok := peer.FromContext(stream.Context()); ok {
		log = log.With("client", from.Addr.String())
	}
	log.Info("a client has come")
	err := w.newSession(stream.Context()).serve(stream.Recv, stream.Send)
	log.Info("a client has gone", "cause", err)
	return transport.ToStatus(err)
}

// Exchange takes another worker's letters, until either has lost the client or the other.
func (s *service) Exchange(stream protocol.Worker_ExchangeServer) error {
	w := s.worker
	firsts := make(chan *protocol.Letter, 1)
	go func() {
		l, _ := stream.Recv() // nil names no client
		firsts <- l
	}()
	var first *protocol.Letter
	select {
	case first = <-firsts:
	case <-time.After(w.config.Transport.Timeout):
	}
	w.mu.Lock()
	sessions := w.sessions[string(first.GetClient())]
	w.mu.Unlock()
	if len(sessions) == 0 || string(first.Addressee) != w.identity {
		return transport.ToStatus(tensor.Errorf(tensor.Unavailable, "the worker at that address does not know the client; list each by an address that the others can reach"))
	}
	return transport.ToStatus(sessions[0].serveLink(stream, string(first.Sender)))
}
