package client

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// A buffer is an id on a worker.
type buffer struct {
	owned.Tag[device]
	typ customdevice.Type

	// These change only under the owner's mutex and while that has no lane open, so either lets a caller read them.
	placement *placement
	id        uint64
}

func (d *device) newBuffer(at *placement, id uint64, t customdevice.Type) *buffer {
	b := &buffer{typ: t, placement: at, id: id}
	owned.Claim(&b.Tag, d)
	return b
}

func (b *buffer) Type() customdevice.Type { return b.typ }

var errLost = tensor.Errorf(tensor.DataLoss, "the value was on a worker that has been lost; keep such values in variables, and list those in the job")

// own takes the open lane, which keeps the buffer from moving.
func (d *device) own(l *lane, b customdevice.Buffer) (*buffer, error) {
	own, err := owned.By[*buffer](d, b)
	if err != nil {
		return nil, err
	}
	if own.placement != l.placement {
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
	if !ok {
		return
	}
	owner := owned.Free(&own.Tag)
	if owner == nil {
		return
	}
	owner.mu.Lock()
	defer owner.mu.Unlock()
	delete(owner.buffers, own)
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
