package ccl

import (
	"encoding/binary"
	"slices"
)

// A gatherData is the piggyback of an all-gather. For each member of a block, process by process, it has the length of that
// member's part, and then the part itself if it is small.
type gatherData struct {
	entries []byte
	small   int
}

func (d *gatherData) load() []byte { return d.entries }

func (d *gatherData) join(h *hop, theirs []byte) {
	if h.isLower {
		d.entries = append(d.entries, theirs...)
	} else {
		d.entries = slices.Concat(theirs, d.entries)
	}
}

func (d *gatherData) add(part []byte) {
	d.entries = binary.AppendUvarint(d.entries, uint64(len(part)))
	if len(part) <= d.small {
		d.entries = append(d.entries, part...)
	}
}

// read returns where each member's part begins in the result, and the small parts, by rank.
func (d *gatherData) read(w *wireLink) (bounds []int, parts [][]byte) {
	n, rest := len(w.membership.ranks), d.entries
	bounds, parts = make([]int, n+1), make([][]byte, n)
	for _, p := range w.layout().processes {
		for _, rank := range p.ranks {
			length, digits := binary.Uvarint(rest)
			size := w.checkSize(rank, length)
			if digits <= 0 || size <= d.small && digits+size > len(rest) {
				w.garbled(rank)
				return bounds, parts
			}
			bounds[rank+1], rest = size, rest[digits:]
			if size <= d.small {
				parts[rank], rest = rest[:size], rest[size:]
			}
		}
	}
	for rank := range n {
		bounds[rank+1] += bounds[rank]
	}
	return bounds, parts
}

// serveAllGather sends each large part once to each other process.
func (w *wireLink) serveAllGather(digest uint64) verdict {
	l, n := w.layout(), len(w.membership.ranks)
	d := &gatherData{small: min(w.piggybackBytes(), MaxPayload/n-binary.MaxVarintLen64)}
	for _, r := range w.requests {
		d.add(r.buffers[0].src)
	}
	if !w.check(digest, d) {
		return disagreed
	}
	for to := range w.otherProcesses(l, 1) {
		for _, r := range w.requests {
			if part := r.buffers[0].src; len(part) > d.small {
				w.send(l.leaderOf(to), part)
			}
		}
	}
	bounds, parts := d.read(w)
	for _, r := range w.requests {
		if !w.fit(&r.buffers[0], bounds[n]) {
			return complete
		}
	}
	for i, rank := range l.here().ranks {
		parts[rank] = w.requests[i].buffers[0].src
	}
	result := w.requests[0].buffers[0].dst
	for rank, part := range parts {
		if place := result[bounds[rank]:bounds[rank+1]]; len(part) == len(place) {
			copy(place, part)
		} else {
			w.receive(l.leaderOf(l.processOf[rank]), place)
		}
	}
	w.handOut(result)
	return complete
}

// handOut copies a result to each member in this process.
func (w *wireLink) handOut(result []byte) {
	for i := 0; i < len(w.requests) && w.err == nil; i++ {
		copyUnlessSame(w.requests[i].buffers[0].dst, result)
	}
}

// A broadcastData is the piggyback of a broadcast. It is empty until the root's data has come.
type broadcastData struct{ data []byte }

func (p *broadcastData) load() []byte { return p.data }

func (p *broadcastData) join(_ *hop, theirs []byte) {
	if len(theirs) > 0 {
		p.data = slices.Clone(theirs)
	}
}

func (w *wireLink) serveSmallBroadcast(digest uint64) verdict {
	l, root, p := w.layout(), w.requests[0].Root, &broadcastData{}
	if i := slices.Index(l.here().ranks, root); i >= 0 {
		p.data = w.requests[i].buffers[0].src
	}
	if !w.checkAndConfirm(digest, p) {
		return disagreed
	}
	if len(p.data) != w.requests[0].inputBytes {
		w.garbled(root)
	}
	w.handOut(p.data)
	return complete
}
