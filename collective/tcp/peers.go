package tcp

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// A peer is what a rank knows of another. The transport's mutex guards it.
//
// Two ranks that call each other at once get two links. Each side sends on one link for good, which keeps its messages in
// order, and reads from all. A link is listed here, or its call is, before the other side can send on it. So a peer that
// is gone has sent its last message once it has neither.
type peer struct {
	settled chan struct{} // closed once out is final; after that, out and, if that is nil, gone are read without the mutex
	out     *link
	polled  atomic.Pointer[[]*link] // a copy of links, to be read without the mutex

	endpoint endpoint
	links    []*link
	calling  bool
	gone     error // why it gets no new link; it is set once
	departed bool  // Receive has been told
}

// A departure is news that the hub sends to all, so that a rank hears of those that it has no link to.
type departure struct {
	Rank  int
	Cause string
}

func (p *peer) isSettled() bool {
	select {
	case <-p.settled:
		return true
	default:
		return false
	}
}

func (p *peer) markGone(rank int, cause error) {
	if p.gone == nil {
		p.gone = tensor.Errorf(tensor.Unavailable, "rank %d is gone: %w", rank, cause)
	}
}

// linkTo returns the link to send on, and makes one if there is none.
func (t *transport) linkTo(ctx context.Context, rank int) (*link, error) {
	p := &t.peers[rank]
	if !p.isSettled() {
		t.connect(rank)
		select {
		case <-p.settled:
		case <-ctx.Done():
			return nil, cancellation.Error(ctx)
		case <-t.ctx.Done():
			return nil, errClosed
		}
	}
	if p.out == nil {
		return nil, p.gone
	}
	return p.out, nil
}

// update changes a peer under the mutex, and then does what follows from its new state.
func (t *transport) update(rank int, change func(*peer)) {
	p := &t.peers[rank]
	t.mu.Lock()
	change(p)
	p.polled.Store(new(slices.Clone(p.links)))
	// Nothing is sent during a call, because Close cuts a call off, and the other side then trusts no link of ours.
	if !p.calling && !p.isSettled() && (len(p.links) > 0 || p.gone != nil) {
		if len(p.links) > 0 {
			p.out = p.links[0]
		}
		close(p.settled)
	}
	departs := p.gone != nil && !p.calling && len(p.links) == 0 && !p.departed
	if departs {
		t.recordDeparture(rank)
	}
	t.mu.Unlock()
	ccl.Signal(t.changed)
	if departs && t.ctx.Err() == nil {
		t.Lose(rank, p.gone)
	}
}

// recordDeparture needs the mutex.
func (t *transport) recordDeparture(rank int) {
	t.peers[rank].departed = true
	t.departures = append(t.departures, departure{rank, t.peers[rank].gone.Error()})
	for t.peers[t.hub].departed { // this rank never has
		t.hub++
	}
	if t.hub != t.Rank() {
		return
	}
	for i := range t.peers {
		for _, l := range t.peers[i].links {
			ccl.Signal(l.wake)
		}
	}
}

// unlink forgets a link that has ended. After a goodbye, from either side, any other link still has messages to carry.
func (t *transport) unlink(rank int, ended *link, cause error) {
	var others []*link
	t.update(rank, func(p *peer) {
		p.links = slices.DeleteFunc(p.links, func(l *link) bool { return l == ended })
		p.markGone(rank, cause)
		others = slices.Clone(p.links)
	})
	if errors.Is(cause, errGoodbye) || t.ctx.Err() != nil {
		return
	}
	for _, l := range others {
		l.end(cause)
	}
}

// news returns the departures after the first few, if it is for this rank to tell of them. To a rank that is closing,
// all others seem to depart.
func (t *transport) news(told int) []departure {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hub != t.Rank() || t.ctx.Err() != nil {
		return nil
	}
	return t.departures[told:]
}

// hearOf takes the hub's word only for a rank that this one has no link to. A link finds out by itself.
func (t *transport) hearOf(d departure) error {
	if d.Rank < 0 || d.Rank >= t.Size() || d.Rank == t.Rank() {
		return errUnreadable
	}
	t.update(d.Rank, func(p *peer) {
		if p.gone == nil && len(p.links) == 0 {
			p.gone = tensor.Errorf(tensor.Unavailable, "%s", d.Cause)
		}
	})
	return nil
}

// followHub keeps the hub linked to every rank when rank 0 has left and others stay. It looks only now and then, so that the
// ranks of a job that is ending do not each take over in turn.
func (t *transport) followHub() {
	for pause(t.ctx, liveness.HeartbeatInterval(t.Timeout)) {
		t.mu.Lock()
		hub := t.hub
		t.mu.Unlock()
		if hub != t.Rank() {
			t.connect(hub)
			continue
		}
		for rank := hub + 1; rank < t.Size(); rank++ {
			t.connect(rank)
		}
	}
}
