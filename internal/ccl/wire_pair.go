package ccl

// confirmBit is set in the digest of a send or a receive that wants the check confirmed.
const confirmBit = 1

// servePair makes a send between two processes. The first chunk rides with the check, so unless an end wants that
// confirmed, the call takes one latency. It has the messages of [wireLink.check], and so meets that of a refused call.
func (w *wireLink) servePair(digest uint64) verdict {
	r, other := w.requests[0], 1-w.membership.rank
	data := r.buffers[0].src
	first := min(len(data), MaxPayload)
	own := max(digest&^confirmBit, 2*confirmBit) // which is never differing
	if !r.unconfirmed {
		own |= confirmBit
	}
	var outgoing, incoming []byte
	if r.Kind == Send {
		outgoing = data[:first]
	} else {
		incoming = data[:first]
	}
	w.sendChunk(other, outgoing, own)
	m := w.next(other, true)
	defer m.release()
	switch {
	case w.err != nil:
	case m.value|confirmBit != own|confirmBit:
		return disagreed
	case len(m.payload) != len(incoming):
		w.garbled(other)
	case (own|m.value)&confirmBit != 0:
		w.check(digest, nil)
	}
	if w.err != nil {
		return complete
	}
	copy(incoming, m.payload)
	if first < len(data) {
		w.broadcast(data[first:], 0)
	}
	return complete
}
