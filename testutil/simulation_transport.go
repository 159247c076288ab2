package testutil

import (
	"context"
	"io"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A simulatedTransport is one rank's end of a network.
type simulatedTransport struct {
	// These never change.
	network *network
	rank    int
	changed chan struct{} // holds at most one signal, for Receive

	// The network's mutex guards these.
	inbox       []*message
	closed      bool
	inFlight    int // its messages, and the notice of its closing, that are on their way
	departures  int // how many of the network's it has reported
	lastReceipt int
	sent        traffic
}

var errTransportClosed = tensor.Errorf(tensor.FailedPrecondition, "the transport is closed; a rank can join one group, once")

func (t *simulatedTransport) Rank() int { return t.rank }
func (t *simulatedTransport) Size() int { return t.network.cluster.Ranks }

// Send never waits. What it sends to a rank that has closed is lost, as Receive will report.
func (t *simulatedTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	n, size := t.network, len(header)+len(payload)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case to < 0 || to >= t.Size() || to == t.rank:
		return invalid.Argument("rank %d cannot send to rank %d; give another rank from 0 to %d", t.rank, to, t.Size()-1)
	case size > collective.MaxMessage:
		return invalid.Argument("the message has %d bytes; send it in parts of at most %d", size, collective.MaxMessage)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if t.closed {
		return errTransportClosed
	}
	t.sent.messages++
	t.sent.bytes[n.cluster.top(t.rank, to)] += int64(size)
	if n.transports[to].closed {
		return nil
	}
	t.inFlight++
	n.outbox = append(n.outbox, &message{from: t.rank, to: to, size: size, data: slices.Concat(header, payload), cause: t.lastReceipt, sent: n.now()})
	ccl.Signal(n.posted)
	return nil
}

// deliver needs the network's mutex.
func (t *simulatedTransport) deliver(m *message) {
	if t.closed {
		m.data = nil
		return
	}
	t.inbox = append(t.inbox, m)
	ccl.Signal(t.changed)
}

func (t *simulatedTransport) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	n := t.network
	n.mu.Lock()
	defer n.mu.Unlock()
	for {
		switch {
		case t.closed:
			return -1, 0, errTransportClosed
		case ctx.Err() != nil:
			return -1, 0, ctx.Err()
		case len(t.inbox) > 0:
			return t.take(buffer)
		case t.departures < len(n.departed):
			t.departures++
			return n.departed[t.departures-1], 0, io.EOF
		}
		t.await(ctx)
	}
}

// await needs the network's mutex, and lets go of it while it waits.
func (t *simulatedTransport) await(ctx context.Context) {
	n := t.network
	n.receivers[t] = struct{}{}
	n.mu.Unlock()
	select {
	case <-t.changed:
	case <-ctx.Done():
	}
	n.mu.Lock()
	delete(n.receivers, t)
}

// take needs the network's mutex.
func (t *simulatedTransport) take(buffer []byte) (from, size int, err error) {
	n, m := t.network, t.inbox[0]
	if m.size > len(buffer) {
		return -1, 0, invalid.Argument("a message of %d bytes does not fit a buffer of %d; give one of collective.MaxMessage", m.size, len(buffer))
	}
	t.inbox = t.inbox[1:]
	copy(buffer, m.data)
	m.data = nil
	t.lastReceipt = len(n.receipts)
	n.receipts = append(n.receipts, receipt{rank: t.rank, at: n.now(), cause: m.cause})
	return m.from, m.size, nil
}

func (t *simulatedTransport) Close() error {
	n := t.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if t.closed {
		return nil
	}
	t.closed = true
	for _, m := range t.inbox {
		m.data = nil
	}
	t.inbox = nil
	t.inFlight++
	n.closing = append(n.closing, t.rank)
	ccl.Signal(n.posted)
	ccl.Signal(t.changed)
	return nil
}

func (t *simulatedTransport) sentSoFar() traffic {
	t.network.mu.Lock()
	defer t.network.mu.Unlock()
	return t.sent
}
