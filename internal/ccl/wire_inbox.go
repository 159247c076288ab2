package ccl

// An inbox holds what has arrived for one group, which this member may not have joined yet. The endpoint's mutex guards
// all but changed, which may be signalled under any lock.
type inbox struct {
	entered, finished uint64             // counts of this member's rounds
	queues            map[int]*[]message // by sender, whose rounds only grow
	queued            int
	aborts            map[uint64]error // by round
	interrupted       error
	changed           chan struct{} // holds at most one signal, for the group's running call
}

func newInbox() *inbox {
	return &inbox{queues: map[int]*[]message{}, aborts: map[uint64]error{}, changed: make(chan struct{}, 1)}
}

func (in *inbox) signal() { Signal(in.changed) }

// add takes over some data or an abort.
func (in *inbox) add(m message) {
	switch {
	case m.round < in.finished: // left over from a round that failed
		m.release()
	case m.typ == msgData:
		queue := in.queues[m.from]
		if queue == nil {
			queue = new([]message)
			in.queues[m.from] = queue
		}
		*queue = append(*queue, m)
		in.queued++
	case in.aborts[m.round] == nil:
		in.aborts[m.round] = m.cause()
	}
	in.signal()
}

// next returns a sender's next message, if that is of the given round, and removes it if asked.
func (in *inbox) next(from int, round uint64, take bool) (m message, ok bool) {
	queue := in.queues[from]
	if queue == nil || len(*queue) == 0 || (*queue)[0].round != round {
		return m, false
	}
	if take {
		return in.pop(queue), true
	}
	return (*queue)[0], true
}

func (in *inbox) pop(queue *[]message) message {
	q := *queue
	m := q[0]
	q[0] = message{}
	if len(q) == 1 {
		*queue = q[:0] // so that the next message needs no allocation
	} else {
		*queue = q[1:]
	}
	in.queued--
	return m
}

// discard drops what has arrived, and will arrive, for the rounds before the given one.
func (in *inbox) discard(before uint64) {
	in.finished = before
	delete(in.aborts, before-1)
	if in.queued == 0 {
		return
	}
	for _, queue := range in.queues {
		for len(*queue) > 0 && (*queue)[0].round < before {
			in.pop(queue).release()
		}
	}
}
