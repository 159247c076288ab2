package collective

import (
	"sync"

	"github.com/lockstep/lockstep/internal/spin"
)

// soloBytes is the input below which the last member to arrive does all the work, and saves a second meeting.
const soloBytes = 2 << 10

var reducers = sync.Pool{New: func() any { return new(reducer) }}

// lead starts a round that every member has come to.
func (g *Group) lead(round uint64) {
	err := agree(g.requests)
	if err == nil && g.requests[0].kind == allGather {
		err = g.placeGathered()
	}
	switch {
	case err != nil:
		for _, m := range g.members {
			m.outcome = err
		}
	case g.inputBytes() > soloBytes*len(g.members):
		g.pending.Store(int32(len(g.members)))
		for _, m := range g.members {
			m.unclaimed.Store(true)
		}
		g.advance(working(round))
		return
	default:
		g.work(0, 1)
	}
	g.advance(finished(round))
}

func (g *Group) inputBytes() (total int) {
	for _, r := range g.requests {
		for i := range r.buffers {
			total += len(r.buffers[i].src)
		}
	}
	return total
}

// help does the member's own share of the work, then any that nobody has begun, and waits for the rest.
func (c *Comm) help(round uint64) {
	g := c.group
	for i := range g.members {
		share := (c.rank + i) % len(g.members)
		if !g.members[share].unclaimed.CompareAndSwap(true, false) {
			continue
		}
		g.work(share, len(g.members))
		if g.pending.Add(-1) == 0 {
			g.advance(finished(round))
			return
		}
	}
	if !spin.Until(func() bool { return g.phase.Load() >= finished(round) }) {
		c.sleep(finished(round), nil, nil)
	}
}

// work does one of several shares of the round's collective, straight from the inputs into the outputs.
func (g *Group) work(share, shares int) {
	first := g.requests[0]
	if first.kind == allReduce {
		r := reducers.Get().(*reducer)
		defer reducers.Put(r)
		for i := range first.buffers {
			g.reduceShare(r, i, share, shares)
		}
		return
	}
	for rank := share; rank < len(g.requests); rank += shares {
		dst := g.requests[rank].buffers[0].dst
		if first.kind == broadcast {
			copyUnlessSame(dst, g.requests[first.root].buffers[0].src)
			continue
		}
		for _, r := range g.requests {
			copyUnlessSame(dst, r.buffers[0].src)
			dst = dst[len(r.buffers[0].src):]
		}
	}
}

func copyUnlessSame(dst, src []byte) {
	if len(src) > 0 && &dst[0] != &src[0] {
		copy(dst, src)
	}
}

func (g *Group) reduceShare(r *reducer, index, share, shares int) {
	const cacheLine = 64
	own := &g.requests[share].buffers[index]
	lines := (len(own.src) + cacheLine - 1) / cacheLine
	stop := min(len(own.src), lines*(share+1)/shares*cacheLine)
	for start := lines * share / shares * cacheLine; start < stop; {
		end := min(stop, start+chunkElements*own.dtype.Size())
		r.sources = r.sources[:0]
		for _, request := range g.requests {
			r.sources = append(r.sources, request.buffers[index].src[start:end])
		}
		result := own.dst[start:end]
		r.reduce(result, own.dtype, g.requests[share].reduction)
		for _, request := range g.requests {
			copyUnlessSame(request.buffers[index].dst[start:end], result)
		}
		start = end
	}
	clear(r.sources)
}

// placeGathered gives each member an output of the size that the inputs add up to.
func (g *Group) placeGathered() error {
	total, offset := g.inputBytes(), 0
	for rank, m := range g.members {
		b := &m.request.buffers[0]
		if len(b.dst) < total {
			b.dst = newBytes(total)
		}
		b.dst = b.dst[:total]
		if overlaps(b.dst, b.src) && &b.dst[offset] != &b.src[0] {
			return invalid("member %d, %v: %w", rank, &m.request, errOverlap)
		}
		m.result = b.dst
		offset += len(b.src)
	}
	return nil
}
