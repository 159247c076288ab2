package transport

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/device/remote/internal/wire"
)

// An Outbox sends messages in order on one stream, in batches, and an empty batch when there has been nothing to say.
type Outbox[M proto.Message] struct {
	mu      sync.Mutex
	queue   []M
	bytes   int
	filled  chan struct{}
	drained chan struct{} // closed when there is room again
}

const outboxBytes = 4 * wire.ChunkBytes

func NewOutbox[M proto.Message]() *Outbox[M] {
	return &Outbox[M]{filled: make(chan struct{}, 1), drained: make(chan struct{})}
}

// Put never waits, so it suits messages that are small, or bounded in number.
func (o *Outbox[M]) Put(m M) {
	o.PutLater(m)
	signal(o.filled)
}

// PutLater lets a message wait for the next, or for the next sign of life, since each batch wakes the other side.
func (o *Outbox[M]) PutLater(m M) {
	size := proto.Size(m)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.queue, o.bytes = append(o.queue, m), o.bytes+size; o.bytes >= wire.ChunkBytes {
		signal(o.filled)
	}
}

// WaitForRoom waits until little is queued. It reports false if either channel closes first.
func (o *Outbox[M]) WaitForRoom(call, stream <-chan struct{}) bool {
	return o.WaitBelow(outboxBytes, call, stream)
}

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

func (o *Outbox[M]) take() (batch []M) {
	o.mu.Lock()
	defer o.mu.Unlock()
	count, bytes := 0, 0
	for ; count < len(o.queue) && bytes < wire.ChunkBytes; count++ {
		bytes += proto.Size(o.queue[count])
	}
	batch = slices.Clone(o.queue[:count])
	clear(o.queue[:count])
	if o.queue = o.queue[count:]; len(o.queue) > 0 {
		signal(o.filled)
	}
	if o.bytes -= bytes; o.bytes+bytes >= outboxBytes {
		close(o.drained)
		o.drained = make(chan struct{})
	}
	return batch
}

// Run sends until ctx ends or that fails.
func (o *Outbox[M]) Run(ctx context.Context, timeout time.Duration, send func([]M) error) error {
	pulse := time.NewTicker(HeartbeatInterval(timeout))
	defer pulse.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-o.filled:
		case <-pulse.C:
		}
		if err := send(o.take()); err != nil {
			return err
		}
	}
}

// Flush has what is queued sent at once.
func (o *Outbox[M]) Flush() { signal(o.filled) }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
