package testutil

import (
	"context"
	"io"
	"slices"
	"time"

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

	// The scheduler's mutex guards these.
	inbox       []*message
	closed      bool
	inFlight    int          // its messages, and the notice of its closing, that are on their way
	departures  int          // how many of the network's it has reported
	reported    map[int]bool // the ranks that it has said are gone
	pausedUntil time.Duration
	lastReceipt int
	sent        traffic
}

var errTransportClosed = tensor.Errorf(tensor.FailedPrecondition, "the transport is closed; a rank can join one group, once")

func (t *simulatedTransport) Rank() int { return t.rank }
func (t *simulatedTransport) Size() int { return t.network.cluster.Ranks }

// Send takes no time, but waits for its turn. What it sends to a rank that has closed is lost, as Receive will report.
func (t *simulatedTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	size := len(header) + len(payload)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case to < 0 || to >= t.Size() || to == t.rank:
		return invalid.Argument("rank %d cannot send to rank %d; give another rank from 0 to %d", t.rank, to, t.Size()-1)
	case size > collective.MaxMessage:
		return invalid.Argument("the message has %d bytes; send it in parts of at most %d", size, collective.MaxMessage)
	}
	admitted := make(chan struct{})
	if err := t.post(&message{from: t.rank, to: to, size: size, data: slices.Concat(header, payload)}, admitted); err != nil {
		return err
	}
	<-admitted
	return nil
}

func (t *simulatedTransport) post(m *message, admitted chan<- struct{}) error {
	n := t.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if t.closed {
		return errTransportClosed
	}
	t.sent.messages++
	t.sent.bytes[n.cluster.top(m.from, m.to)] += int64(m.size)
	t.inFlight++
	m.cause, m.sent = t.lastReceipt, n.now()
	n.post(request{from: m.from, to: m.to, data: m.data, admit: func() {
		n.launch(m)
		close(admitted)
	}})
	return nil
}

// deliver needs the scheduler's mutex.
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
		case len(t.inbox) > 0 && t.inbox[0].loss == nil:
			return t.take(buffer)
		case len(t.inbox) > 0:
			from, err = t.inbox[0].from, t.inbox[0].loss
			t.inbox = t.inbox[1:]
		case t.departures < len(n.departed):
			from, err = n.departed[t.departures], io.EOF
			t.departures++
		default:
			t.await(ctx)
			continue
		}
		if !t.reported[from] {
			t.reported[from] = true
			return from, 0, err
		}
	}
}

// await needs the scheduler's mutex, and lets go of it while it waits.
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

// take needs the scheduler's mutex.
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
	t.network.mu.Lock()
	defer t.network.mu.Unlock()
	t.close(true)
	return nil
}

// close needs the scheduler's mutex. Unless the rank says so, the others find out only by its silence.
func (t *simulatedTransport) close(saySo bool) {
	if t.closed {
		return
	}
	t.closed = true
	for _, m := range t.inbox {
		m.data = nil
	}
	t.inbox = nil
	t.inFlight++
	ccl.Signal(t.changed)
	if saySo {
		t.network.post(request{from: t.rank, to: t.rank, admit: func() { t.network.launchNotice(t.rank) }})
	}
}

func (t *simulatedTransport) sentSoFar() traffic {
	t.network.mu.Lock()
	defer t.network.mu.Unlock()
	return t.sent
}
