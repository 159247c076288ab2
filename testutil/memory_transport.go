package testutil

import (
	"context"
	"io"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// MemoryTransports returns the transports of a group whose messages stay in this process. Run a program over them
// to test it on the algorithms that a cluster uses, or wrap them to count, delay or break its messages.
func MemoryTransports(size int) []collective.Transport {
	all := make([]*memoryTransport, max(size, 0))
	transports := make([]collective.Transport, len(all))
	for rank := range all {
		all[rank] = &memoryTransport{rank: rank, all: all, arrived: make(chan struct{}, 1)}
		transports[rank] = all[rank]
	}
	return transports
}

type memoryTransport struct {
	rank    int
	all     []*memoryTransport
	arrived chan struct{}

	mu     sync.Mutex
	queue  []letter
	closed bool
}

type letter struct {
	from int
	data []byte
	err  error
}

func (t *memoryTransport) Rank() int { return t.rank }
func (t *memoryTransport) Size() int { return len(t.all) }

func (t *memoryTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if to < 0 || to >= len(t.all) || !t.all[to].post(letter{from: t.rank, data: slices.Concat(header, payload)}) {
		return tensor.Errorf(tensor.Unavailable, "member %d is not there", to)
	}
	return nil
}

func (t *memoryTransport) post(l letter) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closed {
		t.queue = append(t.queue, l)
	}
	select {
	case t.arrived <- struct{}{}:
	default:
	}
	return !t.closed
}

func (t *memoryTransport) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	for {
		t.mu.Lock()
		if len(t.queue) > 0 {
			l := t.queue[0]
			t.queue[0], t.queue = letter{}, t.queue[1:]
			t.mu.Unlock()
			return l.from, copy(buffer, l.data), l.err
		}
		t.mu.Unlock()
		select {
		case <-t.arrived:
		case <-ctx.Done():
			return -1, 0, ctx.Err()
		}
	}
}

func (t *memoryTransport) Close() error {
	t.mu.Lock()
	wasClosed := t.closed
	t.closed, t.queue = true, nil
	t.mu.Unlock()
	for i := 0; !wasClosed && i < len(t.all); i++ {
		t.all[i].post(letter{from: t.rank, err: io.EOF})
	}
	return nil
}
