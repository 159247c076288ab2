package mailbox

import (
	"cmp"
	"context"
	"io"
	"maps"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Mailbox is one endpoint of a group's [collective.Transport]. Letters may come before it is opened.
type Mailbox struct {
	router  *Router
	group   uint64
	rank    int
	arrived chan struct{} // holds a token if Receive should look again; one goroutine receives at a time

	// Open sets these under the router's mutex, and they do not change afterwards.
	places []string // the identity of each endpoint's process
	send   Sender

	// The router's mutex guards these.
	letters  []*protocol.Letter // each is charged to the quota until it is read
	broken   map[string]error   // places that only this endpoint has lost
	gone     map[int]bool       // the endpoints whose end Receive has reported
	closed   bool
	cost     int   // what the mailbox is charged, apart from its letters
	overflow error // why it has dropped a letter, and all after that
}

// A Sender takes over a letter, and puts it on its way to the endpoint that it names.
type Sender func(context.Context, *protocol.Letter) error

// Rank implements [collective.Transport].
func (b *Mailbox) Rank() int { return b.rank }

// Size implements [collective.Transport].
func (b *Mailbox) Size() int { return len(b.places) }

// Send implements [collective.Transport].
func (b *Mailbox) Send(ctx context.Context, to int, header, payload []byte) error {
	if to < 0 || to >= len(b.places) || len(header)+len(payload) == 0 || len(header)+len(payload) > collective.MaxMessage {
		return invalid.Argument("cannot send %d bytes to member %d of %d", len(header)+len(payload), to, len(b.places))
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	data := append(append(ccl.NewFrame(len(header) + len(payload)).Bytes[:0], header...), payload...)
	return b.send(ctx, &protocol.Letter{Group: b.group, From: uint32(b.rank), To: uint32(to), Data: data})
}

// Receive implements [collective.Transport].
func (b *Mailbox) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	from, frame, err := b.ReceiveFrame(ctx)
	defer frame.Release()
	return from, copy(buffer, frame.Bytes), err
}

// ReceiveFrame implements [ccl.FrameReceiver].
func (b *Mailbox) ReceiveFrame(ctx context.Context) (from int, _ ccl.Frame, _ error) {
	for {
		from, data, err := b.next()
		if from >= 0 || err != nil {
			return from, ccl.AdoptFrame(data), err
		}
		select {
		case <-b.arrived:
		case <-ctx.Done():
			return -1, ccl.Frame{}, ctx.Err()
		}
	}
}

// Connect returns this end's members of the mailbox's group.
func (b *Mailbox) Connect(description *protocol.Group, owners []int, options ...collective.Option) (*collective.Group, error) {
	network := ccl.Network{Transport: b, Version: max(int(description.CollectiveVersion), 1)}
	g, err := ccl.ConnectGroup(network, owners, ccl.Configure(options))
	return (*collective.Group)(g), err
}

// next returns a letter or a loss, or -1 and no error if there is neither yet.
func (b *Mailbox) next() (from int, data []byte, err error) {
	b.router.mu.Lock()
	defer b.router.mu.Unlock()
	for len(b.letters) > 0 {
		l := b.letters[0]
		b.letters[0], b.letters = nil, b.letters[1:]
		b.router.memory.Release(cap(l.Data) + letterOverhead)
		from = int(l.From)
		switch {
		case from >= len(b.places) || from == b.rank || b.gone[from]:
		case len(l.Data) == 0:
			b.gone[from] = true
			return from, nil, io.EOF
		default:
			return from, l.Data, nil
		}
	}
	if b.closed {
		return -1, nil, tensor.Errorf(tensor.Canceled, "the group's step is over")
	}
	if len(b.router.lost) == 0 && len(b.broken) == 0 && b.overflow == nil {
		return -1, nil, nil
	}
	for rank, place := range b.places {
		cause := cmp.Or(b.router.lost[place], b.broken[place], b.overflow)
		if cause != nil && !b.gone[rank] && rank != b.rank {
			b.gone[rank] = true
			return rank, nil, cause
		}
	}
	return -1, nil, nil
}

// closeLocked drops the letters. It needs the router's mutex.
func (b *Mailbox) closeLocked() {
	for _, l := range b.letters {
		b.router.memory.Release(cap(l.Data) + letterOverhead)
	}
	kept := min(b.cost, letterOverhead) // for the record that it is closed
	b.router.memory.Release(b.cost - kept)
	b.letters, b.cost, b.closed = nil, kept, true
	b.wake()
}

// Close implements [collective.Transport]. An empty letter tells each of the others.
func (b *Mailbox) Close() error {
	b.router.mu.Lock()
	closed, gone := b.closed, maps.Clone(b.gone)
	b.closeLocked()
	b.router.mu.Unlock()
	if closed {
		return nil
	}
	for to := range b.places {
		if to != b.rank && !gone[to] {
			_ = b.send(context.Background(), &protocol.Letter{Group: b.group, From: uint32(b.rank), To: uint32(to)}) // one that is lost knows
		}
	}
	return nil
}

func (b *Mailbox) wake() {
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}
