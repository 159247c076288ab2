package transport

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/liveness"
)

// An Outbox is the send queue of one stream. It sends messages in order and in batches, and an empty batch as a
// heartbeat. Any goroutine may put a message, which then is the outbox's; one goroutine calls Run.
type Outbox[M proto.Message] struct {
	wake chan struct{} // holds a token if Run has something to send

	mu      sync.Mutex // guards the fields below; no other lock is taken under it
	queue   []M
	bytes   int           // of the queue, encoded
	drained chan struct{} // closed and replaced when a batch leaves a queue of outboxBytes or more
}

// outboxBytes is the size at which senders of data wait.
const outboxBytes = 4 * wire.ChunkBytes

// NewOutbox returns an empty one.
func NewOutbox[M proto.Message]() *Outbox[M] {
	return &Outbox[M]{wake: make(chan struct{}, 1), drained: make(chan struct{})}
}

// Put never waits, so it suits messages that are small, or bounded in number.
func (o *Outbox[M]) Put(m M) {
	o.PutLater(m)
	o.Flush()
}

// PutLater lets a message wait for the next, or for the next heartbeat, since each batch wakes the other side.
func (o *Outbox[M]) PutLater(m M) {
	size := proto.Size(m)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(o.queue, m)
	o.bytes += size
	if o.bytes >= wire.ChunkBytes {
		o.Flush()
	}
}

// WaitForRoom waits until little is queued. It reports false if either channel closes first.
func (o *Outbox[M]) WaitForRoom(call, stream <-chan struct{}) bool {
	return o.WaitBelow(outboxBytes, call, stream)
}

// WaitBelow is WaitForRoom with a higher limit, in bytes.
func (o *Outbox[M]) WaitBelow(limit int, call, stream <-chan struct{}) bool {
	for {
		o.mu.Lock()
		full, drained := o.bytes >= limit, o.drained
		o.mu.Unlock()
		if !full {
			return true
		}
		select {
		case <-drained:
		case <-call:
			return false
		case <-stream:
			return false
		}
	}
}

func (o *Outbox[M]) nextBatch() (batch []M) {
	o.mu.Lock()
	defer o.mu.Unlock()
	count, bytes := 0, 0
	for ; count < len(o.queue) && bytes < wire.ChunkBytes; count++ {
		bytes += proto.Size(o.queue[count])
	}
	batch = slices.Clone(o.queue[:count])
	clear(o.queue[:count])
	o.queue = o.queue[count:]
	if len(o.queue) > 0 {
		o.Flush()
	}
	if o.bytes >= outboxBytes {
		close(o.drained)
		o.drained = make(chan struct{})
	}
	o.bytes -= bytes
	return batch
}

// Run sends until ctx ends or that fails.
func (o *Outbox[M]) Run(ctx context.Context, timeout time.Duration, send func([]M) error) error {
	heartbeat := time.NewTicker(liveness.HeartbeatInterval(timeout))
	defer heartbeat.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-o.wake:
		case <-heartbeat.C:
		}
		if err := send(o.nextBatch()); err != nil {
			return err
		}
	}
}

// Flush has what is queued sent at once.
func (o *Outbox[M]) Flush() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}
