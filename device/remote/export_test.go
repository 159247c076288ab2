package remote

import (
	"context"
	"net"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
)

// ListenOn is Listen without TCP.
func ListenOn(listener net.Listener, devices []customdevice.Device, options ...Option) (*Worker, error) {
	w, err := newWorker(devices, options)
	if err == nil {
		w.start(listener)
	}
	return w, err
}

func hooksOf(c *config) *hooks {
	if c.hooks == nil {
		c.hooks = &hooks{}
	}
	return c.hooks
}

// WithDialer has a client or a worker make its calls without TCP.
func WithDialer(open func(context.Context, string) (net.Conn, error)) Option {
	return func(c *config) { hooksOf(c).dialer = open }
}

// AsFirstRelease has a client or a worker greet as the first release does, and without the given ops.
func AsFirstRelease(unknownOps ...string) Option {
	return func(c *config) {
		hooksOf(c).editHello = func(hello *protocol.Hello) {
			hello.Arithmetic, hello.Redefines, hello.GroupsByPlace = 0, false, false
			for _, op := range unknownOps {
				delete(hello.Ops, op)
			}
		}
	}
}

// MemoryInUse returns what counts against the worker's limit.
func (w *Worker) MemoryInUse() int64 { return w.memory.used.Load() }
