package remote

import (
	"context"
	"net"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/worker"
)

// ListenOn is Listen without TCP.
func ListenOn(listener net.Listener, devices []customdevice.Device, options ...Option) (*Worker, error) {
	c, err := newConfig(options)
	if err != nil {
		return nil, err
	}
	impl, err := worker.New(devices, c.forWorker())
	if err != nil {
		return nil, err
	}
	impl.Start(listener)
	return &Worker{impl: impl}, nil
}

// WithDialer has a client or a worker make its calls without TCP.
func WithDialer(open func(context.Context, string) (net.Conn, error)) Option {
	return func(c *config) { c.transport.Dialer = open }
}

// AsFirstRelease has a client or a worker greet as the first release does, and without the given ops.
func AsFirstRelease(unknownOps ...string) Option {
	return func(c *config) {
		c.editHello = func(hello *protocol.Hello) {
			hello.Arithmetic, hello.Redefines, hello.GroupsByPlace, hello.CollectiveVersion = 0, false, false, 0
			hello.Cores = nil
			for _, op := range unknownOps {
				delete(hello.Ops, op)
			}
		}
	}
}

// OnMachine has a worker greet as if it ran on the machine of that name.
func OnMachine(name string) Option {
	return func(c *config) {
		c.editHello = func(hello *protocol.Hello) { hello.Cores = []byte(name) }
	}
}

// MemoryInUse returns what counts against the worker's limit.
func (w *Worker) MemoryInUse() int64 { return w.impl.MemoryInUse() }
