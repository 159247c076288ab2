package ccl

import (
	"bytes"
	"context"
	"sync"

	"github.com/cespare/xxhash/v2"
)

// The members of a group that share a process make each call through the first of them, their leader. It checks the call
// with the other leaders, and does reductions and all-gathers for all. So those cost messages by process, and not by member.

// A verdict says what a member has left to do once its leader is done.
type verdict uint8

const (
	complete  verdict = iota // nothing
	agreed                   // to move its own data
	disagreed                // to find out who asked for what
)

// A handoff lends a member's request, and so its buffers, to the leader.
type handoff struct {
	returned chan struct{} // closed once a leader that has claimed the request is done with it, and has set the next two
	verdict  verdict
	err      error

	mu        sync.Mutex // guards the rest
	request   *request
	withdrawn error                   // why the member has given the call up
	stop      context.CancelCauseFunc // of the leader's call, once that has claimed the request
}

func (h *handoff) claim(stop context.CancelCauseFunc) (*request, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.withdrawn != nil {
		return nil, h.withdrawn
	}
	h.stop = stop
	return h.request, nil
}

// withdraw returns once the leader no longer uses the request.
func (h *handoff) withdraw(cause error) {
	h.mu.Lock()
	h.withdrawn = cause
	stop := h.stop
	h.mu.Unlock()
	if stop != nil {
		stop(cause)
		<-h.returned
	}
}

// run makes a call by version 2 of the protocol.
func (w *wireLink) run() {
	var v verdict
	if l := w.layout(); l.leaderOf(l.own) == w.membership.rank {
		v = w.lead()
	} else {
		v = w.follow(l.leaderOf(l.own))
	}
	switch {
	case w.err != nil:
	case v == disagreed:
		w.explainDisagreement()
	case v == agreed:
		w.move()
	}
}

func (w *wireLink) follow(leader int) verdict {
	if w.err != nil {
		return complete
	}
	w.handedOff = &handoff{request: &w.membership.request, returned: make(chan struct{})}
	envelope := header{typ: msgData, from: w.membership.member.rank, group: w.membership.id, round: w.round}
	w.endpoint.neighbour(w.membership.ranks[leader]).dispatch(message{header: envelope, handoff: w.handedOff})
	w.await(nobody, nil, w.handedOff.returned)
	if w.err != nil {
		return complete
	}
	w.err, w.othersKnow = w.handedOff.err, w.handedOff.err != nil
	v := w.handedOff.verdict
	w.handedOff = nil
	return v
}

func (w *wireLink) lead() verdict {
	w.claimHandoffs()
	if w.err != nil {
		return complete
	}
	v := w.serve(w.digest())
	if w.err == nil {
		w.returnHandoffs(v, nil)
	}
	return v
}

// claimHandoffs waits for this process's other members.
func (w *wireLink) claimHandoffs() {
	w.requests = append(w.requests[:0], &w.membership.request)
	followers := w.layout().here().ranks[1:]
	if len(followers) > 0 {
		w.ctx, w.stop = context.WithCancelCause(w.ctx) // it ends with the call's
	}
	for _, rank := range followers {
		m := w.next(rank, true)
		if w.err != nil {
			return
		}
		var r *request
		r, w.err = m.handoff.claim(w.stop)
		if w.err != nil {
			return
		}
		w.claimed, w.requests = append(w.claimed, m.handoff), append(w.requests, r)
	}
}

func (w *wireLink) returnHandoffs(v verdict, err error) {
	for _, h := range w.claimed {
		h.verdict, h.err = v, err
		close(h.returned)
	}
	clear(w.claimed)
	w.claimed = w.claimed[:0]
}

// takeBack gives each member its own buffers again, if the call has not come to its end.
func (w *wireLink) takeBack(cause error) {
	w.returnHandoffs(complete, cause)
	if w.handedOff != nil {
		w.handedOff.withdraw(cause)
		w.handedOff = nil
	}
}

// differing stands in for the digest of requests that are refused, or not all the same.
const differing = 0

// digest sums up the requests of this process.
func (w *wireLink) digest() uint64 {
	own := w.requests[0].signature
	for _, r := range w.requests {
		if r.refusal != nil || !bytes.Equal(r.signature, own) {
			return differing
		}
	}
	return max(xxhash.Sum64(own), differing+1)
}

// serve checks the call, and does as much of it as a leader can.
func (w *wireLink) serve(digest uint64) verdict {
	if digest == differing {
		w.check(differing, nil)
		return disagreed
	}
	if w.parent != nil && len(w.requests) == 1 {
		return w.servePair(digest)
	}
	switch w.requests[0].Kind {
	case AllReduce, Reduce, ReduceScatter:
		return w.serveReduction(digest)
	case AllGather, Split:
		return w.serveAllGather(digest)
	case Broadcast, Send, Receive:
		if w.requests[0].inputBytes <= w.piggybackBytes() {
			return w.serveSmallBroadcast(digest)
		}
	}
	if !w.checkAndConfirm(digest, nil) {
		return disagreed
	}
	return agreed
}
