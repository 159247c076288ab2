package ccl

import "iter"

// In these algorithms each member moves its own data. They know nothing of the transport. n is the size of the group.

// others yields the other members, in an order that balances the load: no two members start with the same.
func (w *wireLink) others(direction int) iter.Seq[int] {
	return w.around(w.membership.rank, len(w.membership.ranks), direction)
}

// otherProcesses is others for a leader.
func (w *wireLink) otherProcesses(l *layout, direction int) iter.Seq[int] {
	return w.around(l.own, len(l.processes), direction)
}

func (w *wireLink) around(own, n, direction int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for distance := 1; distance < n && w.err == nil; distance++ {
			if !yield((own + direction*distance + n) % n) {
				return
			}
		}
	}
}

// move carries out a call that does not reduce, once the members have agreed on it.
func (w *wireLink) move() {
	switch r := &w.membership.request; r.Kind {
	case Barrier:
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
