package remote

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// A Worker serves devices to clients. It also offers gRPC's health service.
type Worker struct {
	config
	identity string
	devices  []*customdevice.Async
	memory   *budget
	shelf    shelf
	cache    graphCache
	listener net.Listener
	server   *grpc.Server
	served   chan struct{}
	closing  func() error

	mu       sync.Mutex
	clients  int
	sessions map[string][]*session // by the client's identity; it has several if it lists this worker twice
}

// Listen starts a worker on a TCP address, which is 127.0.0.1:0 if it is empty. The worker owns the devices from then
// on. They may be wrapped, but not parallel: serve the components, and let the client put them together.
func Listen(address string, devices []customdevice.Device, options ...Option) (*Worker, error) {
	w, err := newWorker(devices, options)
	if err != nil {
		return nil, err
	}
	resolved, err := net.ResolveTCPAddr("tcp", cmp.Or(address, "127.0.0.1:0"))
	if err != nil {
		return nil, invalid.Argument("cannot listen on %q (%w); write HOST:PORT", address, err)
	}
	if err := w.checkListener(resolved); err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, tensor.Errorf(tensor.Unavailable, "%w; choose another address, or port 0 for any that is free", err)
	}
	w.start(patientListener{listener})
	return w, nil
}

func (w *Worker) start(listener net.Listener) {
	w.listener = listener
	w.server, w.served = grpc.NewServer(w.serverOptions()...), make(chan struct{})
	protocol.RegisterWorkerServer(w.server, &service{worker: w})
	grpc_health_v1.RegisterHealthServer(w.server, health.NewServer())
	go func() {
		defer close(w.served)
		if err := w.server.Serve(w.listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			w.logger.Error("the worker can take no more clients", "cause", err)
		}
	}()
	w.closing = sync.OnceValue(func() error {
		w.server.Stop()
		<-w.served
		return w.closeDevices()
	})
}

func newWorker(devices []customdevice.Device, options []Option) (*Worker, error) {
	settings, err := newConfig(options)
	settings.logger = cmp.Or(settings.logger, slog.New(slog.DiscardHandler))
	if err == nil && len(devices) == 0 {
		err = invalid.Argument("a worker needs at least one device; try cpu.Devices(2)")
	}
	if err == nil {
		err = settings.checkCertificates()
	}
	if err != nil {
		return nil, err
	}
	w := &Worker{config: settings, identity: rand.Text(), memory: &budget{limit: settings.memoryLimit}, sessions: map[string][]*session{}}
	w.shelf = shelf{memory: w.memory, values: map[string]*tensor.Tensor{}}
	w.cache = graphCache{memory: w.memory, constants: map[constantKey]*constant{}}
	w.memory.reclaim = w.cache.reclaim
	names := map[string]bool{}
	for i, d := range devices {
		queued, err := customdevice.NewAsync(&served{Device: customdevice.Intercept(d, w.shelf.intercept, customdevice.WithWholeCalls())}, customdevice.WithInFlightLimit(2*windowOps))
		if _, usableErr := customdevice.NewFallback(d); cmp.Or(usableErr, err) != nil {
			return nil, fmt.Errorf("device %d: %w", i, cmp.Or(usableErr, err))
		}
		name := d.Name().Short()
		if _, err := customdevice.ParseName(name); err != nil || names[name] || driver.Widths(d) != nil {
			return nil, invalid.Argument("device %d, %q, must have a name of its own that can be parsed, and must not be parallel", i, name)
		}
		names[name], w.devices = true, append(w.devices, queued)
	}
	return w, nil
}

type served struct {
	customdevice.Device
	spin.Frugal
}

// Address returns where the worker listens.
func (w *Worker) Address() string { return w.listener.Addr().String() }

// Close ends every session, frees the port, and closes the devices. Closing again does nothing.
func (w *Worker) Close() error { return w.closing() }

func (w *Worker) closeDevices() (err error) {
	for _, d := range w.devices {
		err = errors.Join(err, d.Close())
	}
	return err
}

type service struct {
	protocol.UnimplementedWorkerServer
	worker *Worker
}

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
	if clients > w.maxClients {
		return toStatus(tensor.Errorf(tensor.ResourceExhausted, "the worker has its limit of %d clients; wait for one to leave, or raise that", w.maxClients))
	}
	log := w.logger
	if from, ok := peer.FromContext(stream.Context()); ok {
		log = log.With("client", from.Addr.String())
	}
	log.Info("a client has come")
	err := w.newSession(stream.Context()).serve(stream.Recv, stream.Send)
	log.Info("a client has gone", "cause", err)
	return toStatus(err)
}

// receiving calls receive on a goroutine of its own, since only the end of a stream's handler can interrupt that.
func receiving(ctx context.Context, end context.CancelCauseFunc, receive func() (*protocol.Requests, error)) <-chan *protocol.Requests {
	messages := make(chan *protocol.Requests)
	go func() {
		for {
			m, err := receive()
			if err != nil {
				end(fromStatus(err))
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

// Exchange takes another worker's letters, until either has lost the client or the other.
func (s *service) Exchange(stream protocol.Worker_ExchangeServer) error {
	w := s.worker
	greeting := make(chan *protocol.Letter, 1)
	go func() {
		l, _ := stream.Recv() // nil names no client
		greeting <- l
	}()
	var first *protocol.Letter
	select {
	case first = <-greeting:
	case <-time.After(w.timeout):
	}
	w.mu.Lock()
	sessions := w.sessions[string(first.GetClient())]
	w.mu.Unlock()
	if len(sessions) == 0 || string(first.Addressee) != w.identity {
		return toStatus(tensor.Errorf(tensor.Unavailable, "the worker at that address does not know the client; list each by an address that the others can reach"))
	}
	return toStatus(sessions[0].hear(stream, string(first.Sender)))
}
