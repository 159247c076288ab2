package ccl

import "bytes"

// serialBytes is the input for each member below which the last to arrive does all the work, and saves a second wait.
const serialBytes = 8 << 10

// streamingBytes is the output, over all members, that is unlikely to stay in the cache.
const streamingBytes = 12 << 20

// lead starts a round that every member has come to.
func (l *shmLink) lead(round uint64) {
	g, own := l.group, l.request
	agreed, input := len(own.signature) > 0, 0
	for i := range g.links {
		r := g.links[i].request
		input += r.inputBytes
		agreed = agreed && bytes.Equal(r.signature, own.signature)
	}
	switch {
	case !agreed:
		g.refuse()
	case input > serialBytes*len(g.links):
		g.pending.Store(int32(len(g.links)))
		for i := range g.links {
			g.links[i].unclaimed.Store(true)
		}
		g.advance(working(round))
		return
	default:
		g.work(0, 1)
	}
	g.advance(finished(round))
}

func (g *shmGroup) refuse() {
	asks := make([]string, len(g.links))
	for i := range g.links {
		asks[i] = g.links[i].request.String()
	}
	err := disagreement(g.ranks, asks)
	for i := range g.links {
		g.links[i].outcome = err
	}
}

// help does the member's own share of the work, then any that nobody has begun, and waits for the rest.
func (l *shmLink) help(round uint64) {
	g := l.group
	for i := range g.links {
		share := (l.index + i) % len(g.links)
		unclaimed := &g.links[share].unclaimed
		if !unclaimed.Load() || !unclaimed.Swap(false) {
			continue
		}
		g.work(share, len(g.links))
		if g.pending.Add(-1) == 0 {
			g.advance(finished(round))
			return
		}
	}
	if !l.spin(finished(round)) {
		l.sleep(finished(round), nil, nil)
	}
}

// work does one of several shares of the round's collective, straight from the inputs into the outputs.
func (g *shmGroup) work(share, shares int) {
	switch own := g.links[share].request; own.Kind {
	case Barrier:
	case AllReduce, Reduce:
		for index := range own.buffers {
			const line = len(cacheLine{})
			size := len(own.buffers[index].src)
			lines := (size + line - 1) / line
			g.reduce(own, index, min(size, lines*share/shares*line), min(size, lines*(share+1)/shares*line), nil)
		}
	default:
		for to := share; to < len(g.links); to += shares {
			g.links[to].outcome = g.deliver(to)
		}
	}
}

// reduce combines a range of one buffer: into part or, if that is nil, into every member's output that there is.
func (g *shmGroup) reduce(own *request, index, start, stop int, part []byte) {
	if start == stop {
		return
	}
	r := takeReducer(own.buffers[index].dtype, own.Reduction, len(g.links))
	defer r.release()
	if b := &own.buffers[index]; len(b.src)*len(g.links) >= streamingBytes {
		inPlace, _ := overlap(b.dst, b.src)
		r.streaming = !inPlace
	}
	if part != nil {
		r.outputs = append(r.outputs, part)
	}
	for i := range g.links {
		b := &g.links[i].request.buffers[index]
		r.inputs = append(r.inputs, b.src[start:stop])
		if part == nil && b.dst != nil {
			r.outputs = append(r.outputs, b.dst[start:stop])
		}
	}
	r.run()
}

// deliver fills one member's output.
func (g *shmGroup) deliver(to int) error {
	own := g.links[to].request
	if own.Kind == ReduceScatter {
		err := own.buffers[0].fit(len(own.partFor(to)))
		if err == nil {
			g.reduce(own, 0, own.bounds[to], own.bounds[to+1], own.buffers[0].dst)
		}
		return err
	}
	size := 0
	for from := range g.links {
		if own.sends(from, to) {
			size += len(g.links[from].request.partFor(to))
		}
	}
	if err := own.buffers[0].fit(size); err != nil {
		return err
	}
	rest := own.buffers[0].dst
	for from := range g.links {
		if own.sends(from, to) {
			part := g.links[from].request.partFor(to)
			copyUnlessSame(rest, part)
			rest = rest[len(part):]
		}
	}
	return nil
}
