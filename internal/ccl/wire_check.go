package ccl

import "github.com/lockstep/lockstep/tensor"

// Every call begins with a check, whose messages take the same ways whatever was asked. So members that disagree still
// meet. A small call is over when its check is, since its data rides along.

// A piggyback is the data that rides with a check.
type piggyback interface {
	// load returns what this process knows so far. That is valid until the next join.
	load() []byte
	// join takes in what the other block of a hop knows. Both blocks have agreed, and so after the last hop have all.
	join(h *hop, theirs []byte)
}

// piggybackBytes is how much is worth sending in every round of a check, to save the rounds that would follow it.
func (w *wireLink) piggybackBytes() int {
	processes := len(w.layout().processes)
	if processes <= 2 { // it travels only once
		return fusedBytes
	}
	return min(max(32<<10, 256*processes), MaxPayload/2)
}

// check reports whether all processes have the same digest, after ⌈log₂ p⌉ rounds for p processes. The piggyback may be nil.
func (w *wireLink) check(digest uint64, data piggyback) bool {
	hops := w.layout().hops
	for i := 0; i < len(hops) && w.err == nil; i++ {
		h, loaded := &hops[i], data != nil && digest != differing
		var own []byte
		if loaded {
			own = data.load()
		}
		for _, to := range h.to {
			w.sendChunk(to, own, digest)
		}
		m := w.next(h.from, true)
		for _, to := range h.relay {
			w.sendChunk(to, m.payload, m.value)
		}
		if m.value != digest {
			digest = differing
		} else if loaded && w.err == nil {
			data.join(h, m.payload)
		}
		m.release()
	}
	return digest != differing && w.err == nil
}

// checkAndConfirm is check for a call in which some member would not otherwise hear from all.
func (w *wireLink) checkAndConfirm(digest uint64, data piggyback) bool {
	if !w.check(digest, data) {
		return false
	}
	// A process that gave up before the last one came has not seen the check end, and so sends nothing more. The latecomer
	// then cannot succeed on the strength of its earlier messages.
	return w.requests[0].hearsFromAll() || w.check(digest, nil)
}

// hearsFromAll reports whether the result of each member depends on all.
func (r *request) hearsFromAll() bool {
	switch r.Kind {
	case AllReduce, ReduceScatter:
		return r.inputBytes > 0
	case AllGather, AllToAll, Split:
		return true
	default:
		return false
	}
}

// explainDisagreement has the members tell each other what they asked for.
func (w *wireLink) explainDisagreement() {
	asks := make([]string, len(w.membership.ranks))
	asks[w.membership.rank] = w.membership.request.String()
	for to := range w.others(1) {
		w.send(to, []byte(asks[w.membership.rank]))
	}
	for from := range w.others(-1) {
		ask := make([]byte, w.incoming(from))
		w.receive(from, ask)
		asks[from] = string(ask)
	}
	if w.err == nil {
		w.err, w.othersKnow = disagreement(w.membership.ranks, asks), true
	}
}

// garbled fails the round for a message that cannot be what a member sent.
func (w *wireLink) garbled(from int) {
	w.err = tensor.Errorf(tensor.DataLoss, "member %d got a message from member %d that does not fit the call; the transport must deliver each message whole, once and in order",
		w.membership.member.rank, w.membership.ranks[from])
}
