package client

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A buffer is an id on a worker.
type buffer struct {
	owner *device
	typ   customdevice.Type
	freed atomic.Bool

	// These change only under the owner's mutex and while that has no lane open, so either lets a caller read them.
	placement *placement
	id        uint64
}

func (b *buffer) Type() customdevice.Type { return b.typ }

var errLost = tensor.Errorf(tensor.DataLoss, "the value was on a worker that has been lost; keep such values in variables, and list those in the job")

// own takes the open lane, which keeps the buffer from moving.
func (d *device) own(l *lane, b customdevice.Buffer) (*buffer, error) {
	own, ok := b.(*buffer)
	switch {
	case !ok || own.owner != d:
		return nil, invalid.Argument("the buffer belongs to another device; transfer it first")
	case own.freed.Load():
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the buffer has been freed")
	case own.placement != l.placement:
		return own, errLost
	}
	return own, nil
}

// track has the buffers move with the device.
func (d *device) track(buffers ...customdevice.Buffer) {
	if d.origin == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, b := range buffers {
		d.buffers[b.(*buffer)] = true
	}
}

func (d *device) Free(b customdevice.Buffer) {
	own, ok := b.(*buffer)
	if !ok || own.freed.Swap(true) {
		return
	}
	own.owner.mu.Lock()
	defer own.owner.mu.Unlock()
	delete(own.owner.buffers, own)
	own.release()
}

// release has the worker free the value.
func (b *buffer) release() {
	conn := b.placement.conn
	if conn.ctx.Err() != nil {
		return
	}
	conn.outbox.PutLater(&protocol.Request{Kind: &protocol.Request_Free{Free: b.id}})
	if wire.SizeOf(b.typ) >= wire.ChunkBytes {
		conn.outbox.Flush()
	}
}
