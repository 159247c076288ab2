package testutil

import (
	"math/rand/v2"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
)

// leastDelay is what even a free network takes, so that a message always arrives at a later time than its causes.
const leastDelay = time.Nanosecond

// A network carries the messages of one set of ranks.
type network struct {
	// These never change.
	*scheduler
	cluster    *Cluster
	transports []*simulatedTransport
	faults     *injector // or nil

	// The scheduler's mutex guards the fields below, the ports, the pairs and the messages.
	ports     portTree
	pairs     map[[2]int]*pair // by sender and receiver
	outages   []outage
	stalled   []*pair                          // that an outage is holding up
	departed  []int                            // the ranks whose closing is known to all, in order
	receivers map[*simulatedTransport]struct{} // that wait in Receive
	arrived   []*message
	receipts  []receipt
}

// A message has its times from the scheduler's origin.
type message struct {
	from, to, size int
	data           []byte // until it is received
	cause          int    // the sender's latest receipt when it sent this, or noReceipt
	sent, arrived  time.Duration
	loss           error // in place of all else: the connection to the sender is lost

	// These are for its way.
	route  []*port       // that its first byte has yet to cross
	tail   time.Duration // when its last byte is through the ports before those
	jitter time.Duration
	pair   *pair
}

// A pair is the stream of messages from one rank to another.
type pair struct {
	from, to    int
	lastSent    time.Duration // of the messages that have been delivered
	lastArrival time.Duration
	due         []*message // whose time has come, in order
	severed     bool
}

func newNetwork(s *scheduler, c *Cluster, faults *injector) *network {
	n := &network{
		scheduler: s,
		cluster:   c,
		faults:    faults,
		ports:     newPortTree(c),
		pairs:     map[[2]int]*pair{},
		receivers: map[*simulatedTransport]struct{}{},
	}
	for rank := range c.Ranks {
		n.transports = append(n.transports, &simulatedTransport{network: n, rank: rank, changed: make(chan struct{}, 1), reported: map[int]bool{}, lastReceipt: noReceipt})
	}
	return n
}

// The methods below need the scheduler's mutex.

func (n *network) pair(from, to int) *pair {
	key := [2]int{from, to}
	if n.pairs[key] == nil {
		n.pairs[key] = &pair{from: from, to: to, lastSent: -1}
	}
	return n.pairs[key]
}

// launch starts a message on its way.
func (n *network) launch(m *message) {
	if n.transports[m.to].closed {
		n.settle(m.from)
		return
	}
	m.pair = n.pair(m.from, m.to)
	m.route = n.ports.route(m.from, m.to)
	m.tail = m.sent
	m.jitter = n.jitter(m)
	n.forward(m, m.sent)
}

// jitter follows from the seed, the pair and the moment of sending, and so from no other traffic. Messages of one moment share it: if two
// goroutines of a rank race to report a failure, it then makes no difference whether one message goes or two.
func (n *network) jitter(m *message) (total time.Duration) {
	const spread = 0x9e3779b97f4a7c15 // or seed 1's next nanosecond would be seed 2's first
	random := rand.New(rand.NewPCG(n.cluster.Seed+uint64(m.sent)*spread, uint64(m.from*maxRanks+m.to)))
	for _, p := range m.route {
		if p.Jitter > 0 {
			total += time.Duration(random.Int64N(int64(p.Jitter) + 1))
		}
	}
	return total
}

// forward takes a message to the next port at which it may have to wait. Its first byte sets out at the time head.
func (n *network) forward(m *message, head time.Duration) {
	for len(m.route) > 0 {
		p := m.route[0]
		m.route = m.route[1:]
		if p.Bandwidth > 0 {
			n.quietlyAt(head, func() { n.reach(p, m) })
			return
		}
		head += p.Latency
		m.tail += p.Latency
	}
	n.scheduleArrival(m)
}

func (n *network) reach(p *port, m *message) {
	p.enqueue(m)
	if !p.busy {
		n.transmit(p)
	}
}

// transmit starts a port's next message. Its first byte goes on at once, so a route costs the time of its slowest port,
// and not the sum of them.
func (n *network) transmit(p *port) {
	p.busy = !p.waiting.empty()
	if !p.busy {
		return
	}
	m, now := p.dequeue(), n.now()
	done := now + timeFor(float64(m.size), p.Bandwidth)
	n.quietlyAt(done, func() { n.transmit(p) })
	m.tail = max(m.tail, done) + p.Latency
	n.forward(m, now+p.Latency)
}

// scheduleArrival is the one place that decides when a message arrives. The messages of a pair come here in order.
func (n *network) scheduleArrival(m *message) {
	m.arrived = max(m.tail+m.jitter, m.sent+leastDelay, m.pair.lastArrival)
	m.pair.lastArrival = m.arrived
	m.route = nil
	n.at(m.arrived, func() {
		m.pair.due = append(m.pair.due, m)
		if len(m.pair.due) == 1 { // or else the pair is stalled, or being drained
			n.drain(m.pair)
		}
	})
}

// drain delivers the first message that is due between a pair, unless an outage holds it up, and has the next follow.
func (n *network) drain(p *pair) {
	if len(p.due) == 0 {
		return
	}
	if !p.severed && n.isCutOff(p) {
		n.stalled = append(n.stalled, p)
		return
	}
	m := p.due[0]
	p.due = p.due[1:]
	if !p.severed {
		m.arrived = n.now()
		n.arrived = append(n.arrived, m)
		n.transports[m.to].deliver(m)
	}
	n.settle(m.from)
	if m.sent != p.lastSent { // messages of one moment are one event, as they have one jitter
		p.lastSent = m.sent
		n.faults.count(counter{trigger: atEvent})
	}
	if len(p.due) > 0 {
		n.at(n.now(), func() { n.drain(p) })
	}
}

// launchNotice sends the news that a rank has closed. One notice serves all ranks, so that closing them all does not take
// a message for each pair. It has the latency of the way to the far end of the cluster.
func (n *network) launchNotice(rank int) {
	delay := leastDelay
	for _, end := range []int{0, n.cluster.Ranks - 1} {
		var latency time.Duration
		for _, p := range n.ports.route(rank, end) {
			latency += p.Latency
		}
		delay = max(delay, latency)
	}
	n.at(n.now()+delay, func() { n.settle(rank) })
}

// settle notes that a message or notice is no longer on its way. Others learn that a rank has closed after its last.
func (n *network) settle(sender int) {
	t := n.transports[sender]
	t.inFlight--
	if !t.closed || t.inFlight > 0 {
		return
	}
	n.departed = append(n.departed, sender)
	for receiver := range n.receivers {
		ccl.Signal(receiver.changed)
	}
}
