package ccl

import (
	"bytes"

	"github.com/lockstep/lockstep/internal/kernel"
)

// soloBytes is the input for each member below which the last to arrive does all the work, and saves a second meeting.
const soloBytes = 8 << 10

// streamingBytes is the output, over all members, that is unlikely to stay in the cache.
const streamingBytes = 12 << 20

// lead starts a round that every member has come to.
func (s *seat) lead(round uint64) {
	m, own := s.meeting, s.request
	agreed, input := len(own.signature) > 0, 0
	for i := range m.seats {
		r := m.seats[i].request
		input += r.inputBytes
		agreed = agreed && bytes.Equal(r.signature, own.signature)
	}
	switch {
	case !agreed:
		m.refuse()
	case input > soloBytes*len(m.seats):
		m.pending.Store(int32(len(m.seats)))
		for i := range m.seats {
			m.seats[i].unclaimed.Store(true)
		}
		m.advance(working(round))
		return
	case !m.reducePair(own):
		m.work(0, 1)
	}
	m.advance(finished(round))
}

// reducePair does a small all-reduce whose tree is a single node, which takes less time than setting up a reducer.
func (m *meeting) reducePair(own *request) bool {
	if len(m.seats) != 2 || own.Kind != AllReduce || own.Reduction == Mean || len(own.buffers) != 1 {
		return false
	}
	left, right := &m.seats[0].request.oneBuffer[0], &m.seats[1].request.oneBuffer[0]
	if accumulatorType(left.dtype) != left.dtype {
		return false
	}
	kernel.Combine(reductions[own.Reduction].op, left.dtype, left.dst, left.src, right.src)
	copy(right.dst, left.dst)
	return true
}

func (m *meeting) refuse() {
	asks := make([]string, len(m.seats))
	for i := range m.seats {
		asks[i] = m.seats[i].request.String()
	}
	err := disagreement(m.ranks, asks)
	for i := range m.seats {
		m.seats[i].outcome = err
	}
}

// help does the member's own share of the work, then any that nobody has begun, and waits for the rest.
func (s *seat) help(round uint64) {
	m := s.meeting
	for i := range m.seats {
		share := (s.index + i) % len(m.seats)
		if unclaimed := &m.seats[share].unclaimed; !unclaimed.Load() || !unclaimed.Swap(false) {
			continue
		}
		m.work(share, len(m.seats))
		if m.pending.Add(-1) == 0 {
			m.advance(finished(round))
			return
		}
	}
	if !s.spin(finished(round)) {
		s.sleep(finished(round), nil, nil)
	}
}

// work does one of several shares of the round's collective, straight from the inputs into the outputs.
func (m *meeting) work(share, shares int) {
	switch own := m.seats[share].request; own.Kind {
	case Barrier:
	case AllReduce, Reduce:
		for index := range own.buffers {
			const line = len(cacheLine{})
			size := len(own.buffers[index].src)
			lines := (size + line - 1) / line
			m.reduce(own, index, min(size, lines*share/shares*line), min(size, lines*(share+1)/shares*line), nil)
		}
	default:
		for to := share; to < len(m.seats); to += shares {
			m.seats[to].outcome = m.deliver(to)
		}
	}
}

// reduce combines a range of one buffer: into part or, if that is nil, into every member's output that there is.
func (m *meeting) reduce(own *request, index, start, stop int, part []byte) {
	if start == stop {
		return
	}
	r := takeReducer(own.buffers[index].dtype, own.Reduction, len(m.seats))
	defer r.release()
	if b := &own.buffers[index]; len(b.src)*len(m.seats) >= streamingBytes {
		inPlace, _ := overlap(b.dst, b.src)
		r.streaming = !inPlace
	}
	if part != nil {
		r.outputs = append(r.outputs, part)
	}
	for i := range m.seats {
		b := &m.seats[i].request.buffers[index]
		r.inputs = append(r.inputs, b.src[start:stop])
		if part == nil && b.dst != nil {
			r.outputs = append(r.outputs, b.dst[start:stop])
		}
	}
	r.run()
}

// deliver fills one member's output.
func (m *meeting) deliver(to int) error {
	own := m.seats[to].request
	if own.Kind == ReduceScatter {
		err := own.buffers[0].fit(len(own.partFor(to)))
		if err == nil {
			m.reduce(own, 0, own.bounds[to], own.bounds[to+1], own.buffers[0].dst)
		}
		return err
	}
	size := 0
	for from := range m.seats {
		if own.sends(from, to) {
			size += len(m.seats[from].request.partFor(to))
		}
	}
	if err := own.buffers[0].fit(size); err != nil {
		return err
	}
	rest := own.buffers[0].dst
	for from := range m.seats {
		if own.sends(from, to) {
			part := m.seats[from].request.partFor(to)
			copyUnlessSame(rest, part)
			rest = rest[len(part):]
		}
	}
	return nil
}
