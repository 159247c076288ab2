package testutil

import (
	"fmt"
	"slices"
	"time"
)

// silenceTimeout is how long a connection outlasts an outage. It is the default of package tcp.
const silenceTimeout = 30 * time.Second

// An outage holds up the messages between some ranks. As TCP sends them again, none is lost unless the connection is.
type outage struct {
	cuts  func(from, to int) bool
	until time.Duration
}

// All these need the scheduler's mutex.

// cutOff begins an outage.
func (n *network) cutOff(duration time.Duration, cuts func(from, to int) bool) {
	until := n.now() + duration
	n.outages = append(n.outages, outage{cuts, until})
	n.at(until, func() {
		stalled := n.stalled
		n.stalled = nil
		for _, p := range stalled {
			n.at(until, func() { n.drain(p) })
		}
	})
	if duration <= silenceTimeout {
		return
	}
	for from := range n.transports {
		for to := range n.transports {
			if from != to && cuts(from, to) {
				n.at(n.now()+silenceTimeout, func() { n.sever(from, to) })
			}
		}
	}
}

func (n *network) isCutOff(p *pair) bool {
	return slices.ContainsFunc(n.outages, func(o outage) bool { return n.now() < o.until && o.cuts(p.from, p.to) })
}

// isolating returns the cut between one rank and all others.
func isolating(rank int) func(from, to int) bool {
	return func(from, to int) bool { return from == rank || to == rank }
}

// pause keeps a rank from being heard, from hearing, and from reaching the store.
func (n *network) pause(rank int, duration time.Duration) {
	t := n.transports[rank]
	t.pausedUntil = max(t.pausedUntil, n.now()+duration)
	n.cutOff(duration, isolating(rank))
}

// sever drops the connection between two ranks, with all that is on its way.
func (n *network) sever(a, b int) {
	for _, p := range []*pair{n.pair(a, b), n.pair(b, a)} {
		if p.severed {
			continue
		}
		p.severed = true
		n.drain(p)
		listener := n.transports[p.to]
		news := &message{from: p.from, loss: fmt.Errorf("rank %d is gone: it has not answered for %v", p.from, silenceTimeout)}
		n.at(max(n.now(), listener.pausedUntil), func() { listener.deliver(news) })
	}
}
