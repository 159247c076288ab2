package ccl

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"iter"
)

// The algorithms know nothing of the transport. n is the size of the group.

// others yields the other members, in an order that balances the load: no two members start with the same.
func (w *wireLink) others(direction int) iter.Seq[int] {
	return func(yield func(int) bool) {
		n := len(w.membership.ranks)
		for distance := 1; distance < n && w.err == nil; distance++ {
			if !yield((w.membership.rank + direction*distance + n) % n) {
				return
			}
		}
	}
}

// dense reports whether the group has many members to a process. A message from each member to each other would then
// cost a process the square of its members, and put no more machines to work.
func (w *wireLink) dense() bool { return len(w.membership.ranks) >= 8*len(w.endpoint.peers.firsts) }

// agree compares the members' requests in ⌈log₂ n⌉ rounds of one small message each. Each member passes on the
// digest of its request, or zeros once it has seen one that differs, to a member twice as far as the last.
func (w *wireLink) agree() {
	r, rank, n := &w.membership.request, w.membership.rank, len(w.membership.ranks)
	var own, other, differs [sha256.Size]byte
	if r.refusal == nil {
		own = sha256.Sum256(r.signature)
	}
	for distance := 1; distance < n; distance *= 2 {
		w.send((rank+distance)%n, own[:])
		w.receive((rank-distance+n)%n, other[:])
		if !bytes.Equal(own[:], other[:]) {
			own = differs
		}
	}
	if own != differs || w.err != nil {
		return
	}
	asks := make([]string, n)
	asks[rank] = r.String()
	for to := range w.others(1) {
		w.send(to, []byte(asks[rank]))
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

// confirm waits until every member has seen the agreement. One that gave up before the last came never has, so
// a latecomer cannot succeed on the strength of its digest. Calls in which all hear from all need not ask.
func (w *wireLink) confirm() {
	r, rank, n := &w.membership.request, w.membership.rank, len(w.membership.ranks)
	if r.Kind == AllReduce && r.inputBytes > 0 || r.Kind == AllGather || r.Kind == AllToAll || r.Kind == Split {
		return
	}
	for distance := 1; distance < n; distance *= 2 {
		w.send((rank+distance)%n, nil)
		w.receive((rank-distance+n)%n, nil)
	}
}

func (w *wireLink) transfer() {
	w.confirm()
	if w.err != nil {
		return
	}
	switch r := &w.membership.request; r.Kind {
	case Barrier:
	case AllReduce, Reduce:
		w.reduceAll()
	case ReduceScatter:
		if !w.fit(&r.buffers[0], len(r.partFor(w.membership.rank))) {
			return
		}
		if w.dense() && w.suitsTree(&r.buffers[0]) {
			w.scatterByTree(&r.buffers[0], r.bounds)
		} else {
			w.reduceByParts(&r.buffers[0], r.bounds)
		}
	case AllGather:
		if w.dense() {
			w.gatherAndBroadcast()
		} else {
			w.deliver()
		}
	case Broadcast, Send, Receive:
		w.broadcast(r.buffers[0].dst, r.Root)
	default:
		w.deliver()
	}
}

// broadcast passes each chunk down a binomial tree as soon as it has come: ⌈log₂ n⌉ rounds.
func (w *wireLink) broadcast(data []byte, root int) {
	n := len(w.membership.ranks)
	position := (w.membership.rank - root + n) % n
	reach := 1 // the members from position up to position+reach get the data through this one
	for reach < n && position&reach == 0 {
		reach *= 2
	}
	for chunk := range chunks(data) {
		if position > 0 {
			w.receive((position-reach+root)%n, chunk)
		}
		for distance := reach / 2; distance > 0; distance /= 2 {
			if position+distance < n {
				w.send((position+distance+root)%n, chunk)
			}
		}
	}
}

// gatherAndBroadcast is an all-gather through member 0, in 3n messages.
func (w *wireLink) gatherAndBroadcast() {
	r := &w.membership.request
	b, own := &r.buffers[0], r.partFor(0)
	if w.membership.rank > 0 {
		w.send(0, own)
		total := make([]byte, 8)
		w.broadcast(total, 0)
		size := w.checkSize(0, binary.LittleEndian.Uint64(total))
		if w.fit(b, size) {
			w.broadcast(b.dst, 0)
		}
		return
	}
	bounds := []int{0, len(own)}
	for from := 1; from < len(w.membership.ranks); from++ {
		bounds = append(bounds, bounds[from]+w.incoming(from))
	}
	if !w.fit(b, bounds[len(bounds)-1]) {
		return
	}
	copy(b.dst, own)
	for from := 1; from < len(w.membership.ranks); from++ {
		w.receive(from, b.dst[bounds[from]:bounds[from+1]])
	}
	w.broadcast(binary.LittleEndian.AppendUint64(nil, uint64(len(b.dst))), 0)
	w.broadcast(b.dst, 0)
}

// deliver sends each part straight to the member that it is for, so every byte travels once.
func (w *wireLink) deliver() {
	r, rank := &w.membership.request, w.membership.rank
	for to := range w.others(1) {
		if r.sends(rank, to) {
			w.send(to, r.partFor(to))
		}
	}
	bounds := make([]int, len(w.membership.ranks)+1)
	for from := range w.membership.ranks {
		bounds[from+1] = bounds[from]
		switch {
		case !r.sends(from, rank):
		case from == rank:
			bounds[from+1] += len(r.partFor(rank))
		default:
			bounds[from+1] += w.incoming(from)
		}
	}
	b := &r.buffers[0]
	if !w.fit(b, bounds[len(bounds)-1]) {
		return
	}
	for from := range w.membership.ranks {
		part := b.dst[bounds[from]:bounds[from+1]]
		switch {
		case !r.sends(from, rank):
		case from == rank:
			copy(part, r.partFor(rank))
		default:
			w.receive(from, part)
		}
	}
}
