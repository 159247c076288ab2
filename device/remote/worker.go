package remote

import (
	"cmp"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/worker"
)

// A Worker serves devices to clients. It also offers gRPC's health service.
type Worker struct {
	_    [0]func() // not comparable, so that it can gain any field
	impl *worker.Worker
}

// Listen starts a worker on a TCP address, which is 127.0.0.1:0 if it is empty. The worker owns the devices from then
// on. They may be wrapped, but not parallel: serve the components, and let the client put them together.
func Listen(address string, devices []customdevice.Device, options ...Option) (*Worker, error) {
	c, err := newConfig(options)
	if err != nil {
		return nil, err
	}
	impl, err := worker.New(devices, c.forWorker())
	if err != nil {
		return nil, err
	}
	listener, err := c.transport.Listen(cmp.Or(address, "127.0.0.1:0"))
	if err != nil {
		return nil, err
	}
	impl.Start(listener)
	return &Worker{impl: impl}, nil
}

// Address returns where the worker listens.
func (w *Worker) Address() string { return w.impl.Address() }

// Close ends every session, frees the port, and closes the devices. Closing again does nothing.
func (w *Worker) Close() error { return w.impl.Close() }
