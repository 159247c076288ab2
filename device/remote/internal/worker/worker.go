package worker

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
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

// A Worker is the state that all sessions share. It is safe for concurrent use.
type Worker struct {
	// New sets these, and they do not change.
	config    Config
	identity  string // of this run, by which a client tells a restart from an outage
	cores     []byte // their digest, by which a client tells which workers share them
	devices   []*customdevice.Async
	memory    *memoryQuota
	published *publishedStore
	cache     *graphCache

	// Start sets these.
	listener net.Listener
	close    func() error

	mu       sync.Mutex            // guards the fields below
	clients  int                   // the open Session streams, also those that are being refused
	sessions map[string][]*session // by the client's identity, several if it lists this worker twice; a slice is replaced, never changed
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
	w := &Worker{config: config, identity: rand.Text(), cores: cores.Digest(), sessions: map[string][]*session{}}
	w.cache = &graphCache{constants: map[constantKey]*constant{}}
	w.memory = newMemoryQuota(config.MemoryLimit, w.cache.reclaim)
	w.cache.memory = w.memory
	w.published = &publishedStore{memory: w.memory, values: map[string]*tensor.Tensor{}}
	names := map[string]bool{}
	for i, d := range devices {
		queued, err := w.queueFor(d)
		if err != nil {
			return nil, fmt.Errorf("device %d: %w", i, err)
		}
		name := d.Name().Short()
		if _, err := customdevice.ParseName(name); err != nil || names[name] || driver.Widths(d) != nil {
			return nil, invalid.Argument("device %d, %q, must have a name of its own that can be parsed, and must not be parallel", i, name)
		}
		names[name] = true
		w.devices = append(w.devices, queued)
	}
	return w, nil
}

// queueFor wraps a device so that it runs the ops on published values, and so that a call never makes a session wait.
func (w *Worker) queueFor(d customdevice.Device) (*customdevice.Async, error) {
	if _, err := customdevice.NewFallback(d); err != nil { // which says best why a device cannot be used
		return nil, err
	}
	intercepted := customdevice.Intercept(d, w.published.intercept, customdevice.WithWholeCalls())
	return customdevice.NewAsync(&served{Device: intercepted}, customdevice.WithInFlightLimit(maxCallsAhead))
}

type served struct {
	customdevice.Device
	spin.OptOut
}

// Start serves on the listener, which the worker then owns. It is called once, before Address and Close.
func (w *Worker) Start(listener net.Listener) {
	w.listener = listener
	server, stopped := w.config.Transport.NewServer(), make(chan struct{})
	protocol.RegisterWorkerServer(server, &service{worker: w})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() {
		defer close(stopped)
		if err := server.Serve(w.listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			w.config.Logger.Error("the worker can take no more clients", "cause", err)
		}
	}()
	w.close = sync.OnceValue(func() error {
		server.Stop()
		<-stopped
		return w.closeDevices()
	})
}

// Address returns where the worker listens.
func (w *Worker) Address() string { return w.listener.Addr().String() }

// MemoryInUse returns the bytes that count against the limit.
func (w *Worker) MemoryInUse() int64 { return w.memory.used.Load() }

// Close ends every session, frees the port, and closes the devices. Closing again does nothing.
func (w *Worker) Close() error { return w.close() }

func (w *Worker) closeDevices() (err error) {
	for _, d := range w.devices {
		err = errors.Join(err, d.Close())
	}
	return err
}
