package worker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// A Config holds a worker's options, which the caller has checked.
type Config struct {
	Transport   transport.Config
	Logger      *slog.Logger // nil for none
	MemoryLimit int64
	MaxClients  int
	EditHello   func(*protocol.Hello) // so as to pass for another release; nil outside tests
}

// A Worker serves devices to clients. It also offers gRPC's health service.
type Worker struct {
	config   Config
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

// Start serves on the listener, which the worker then owns. It is called once, before Address and Close.
func (w *Worker) Start(listener net.Listener) {
	w.listener = listener
	w.server, w.served = w.config.Transport.NewServer(), make(chan struct{})
	protocol.RegisterWorkerServer(w.server, &service{worker: w})
	grpc_health_v1.RegisterHealthServer(w.server, health.NewServer())
	go func() {
		defer close(w.served)
		if err := w.server.Serve(w.listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			w.config.Logger.Error("the worker can take no more clients", "cause", err)
		}
	}()
	w.closing = sync.OnceValue(func() error {
		w.server.Stop()
		<-w.served
		return w.closeDevices()
	})
}

// New returns a worker that has yet to Start.
func New(devices []customdevice.Device, config Config) (*Worker, error) {
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if len(devices) == 0 {
		return nil, invalid.Argument("a worker needs at least one device; try cpu.Devices(2)")
	}
	if err := config.Transport.CheckCertificates(config.Logger); err != nil {
		return nil, err
	}
	w := &Worker{config: config, identity: rand.Text(), memory: &budget{limit: config.MemoryLimit}, sessions: map[string][]*session{}}
	w.shelf = shelf{memory: w.memory, values: map[string]*tensor.Tensor{}}
	w.cache = graphCache{memory: w.memory, constants: map[constantKey]*constant{}}
	w.memory.reclaim = w.cache.reclaim
	names := map[string]bool{}
	for i, d := range devices {
		queued, err := customdevice.NewAsync(&served{Device: customdevice.Intercept(d, w.shelf.intercept, customdevice.WithWholeCalls())}, customdevice.WithInFlightLimit(2*wire.WindowOps))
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

// MemoryInUse returns the bytes that count against the limit.
func (w *Worker) MemoryInUse() int64 { return w.memory.used.Load() }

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

// receiving calls receive on a goroutine of its own, since only the end of a stream's handler can interrupt that.
func receiving(ctx context.Context, end context.CancelCauseFunc, receive func() (*protocol.Requests, error)) <-chan *protocol.Requests {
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
	case <-time.After(w.config.Transport.Timeout):
	}
	w.mu.Lock()
	sessions := w.sessions[string(first.GetClient())]
	w.mu.Unlock()
	if len(sessions) == 0 || string(first.Addressee) != w.identity {
		return transport.ToStatus(tensor.Errorf(tensor.Unavailable, "the worker at that address does not know the client; list each by an address that the others can reach"))
	}
	return transport.ToStatus(sessions[0].hear(stream, string(first.Sender)))
}

// kernelsOf returns what a worker with the given devices tells its clients.
func kernelsOf(devices []*customdevice.Async) string {
	kernels := kernel.Name()
	for _, d := range devices {
		if d.Name().Type != "CPU" {
			kernels = strings.ToLower(d.Name().Type)
		}
	}
	return kernels
}
