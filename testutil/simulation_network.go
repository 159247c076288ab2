package testutil

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
)

// leastDelay is what even a free network takes, so that a message always arrives at a later time than its causes.
const leastDelay = time.Nanosecond

// A network carries the messages of a simulation. It lives in a synctest bubble.
//
// Transports only put what they send in the outbox. One goroutine, in run, decides all the rest, one event at a time and
// only while every other goroutine is blocked. So it does not matter in which order the ranks run.
type network struct {
	// These never change.
	cluster    *Cluster
	origin     time.Time
	transports []*simulatedTransport
	posted     chan struct{} // holds at most one signal: that outbox or closing has grown

	mu        sync.Mutex // guards the fields below, the ports, the messages, and the state of the transports
	outbox    []*message
	closing   []int // the ranks that have closed since the last event
	events    priorityQueue[time.Duration, func()]
	ports     portTree
	pairs     map[[2]int]*pair                 // by sender and receiver
	departed  []int                            // the ranks whose closing is known to all, in order
	receivers map[*simulatedTransport]struct{} // that wait in Receive
	arrived   []*message
	receipts  []receipt
}

// A message has its times from the network's origin.
type message struct {
	from, to, size int
	data           []byte // until it is received
	cause          int    // the sender's latest receipt when it sent this, or noReceipt
	sent, arrived  time.Duration

	// These are for its way.
	route  []*port       // that its first byte has yet to cross
	tail   time.Duration // when its last byte is through the ports before those
	jitter time.Duration
	pair   *pair
}

// A pair is the stream of messages from one rank to another.
type pair struct {
	messages    uint64
	lastArrival time.Duration
}

func newNetwork(c *Cluster) *network {
	n := &network{
		cluster:   c,
		origin:    time.Now(),
		posted:    make(chan struct{}, 1),
		ports:     newPortTree(c),
		pairs:     map[[2]int]*pair{},
		receivers: map[*simulatedTransport]struct{}{},
	}
	for rank := range c.Ranks {
		n.transports = append(n.transports, &simulatedTransport{network: n, rank: rank, changed: make(chan struct{}, 1), lastReceipt: noReceipt})
	}
	return n
}

func (n *network) now() time.Duration { return time.Since(n.origin) }

// run moves messages until ctx ends.
func (n *network) run(ctx context.Context) {
	for {
		synctest.Wait()
		if ctx.Err() != nil {
			return
		}
		idle := n.step()
		if idle == 0 {
			continue
		}
		timer := time.NewTimer(idle)
		select {
		case <-timer.C:
		case <-n.posted:
		case <-ctx.Done():
		}
		timer.Stop()
	}
}

// step takes in what the ranks have done. Then it runs one event, or else returns how long it is until one is due.
func (n *network) step() (idle time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	slices.SortStableFunc(n.outbox, func(a, b *message) int { return cmp.Compare(a.from, b.from) })
	for _, m := range n.outbox {
		n.launch(m)
	}
	slices.Sort(n.closing)
	for _, rank := range n.closing {
		n.launchNotice(rank)
	}
	n.outbox, n.closing = nil, nil

	if n.events.empty() {
		return horizon
	}
	idle = n.events.least() - n.now()
	if idle > 0 {
		return idle
	}
	event := n.events.pop()
	event()
	return 0
}

// The methods below need the mutex.

// launch starts a message on its way.
func (n *network) launch(m *message) {
	if n.transports[m.to].closed {
		n.settle(m.from)
		return
	}
	key := [2]int{m.from, m.to}
	if n.pairs[key] == nil {
		n.pairs[key] = &pair{}
	}
	m.pair = n.pairs[key]
	m.pair.messages++
	m.route = n.ports.route(m.from, m.to)
	m.tail = m.sent
	m.jitter = n.jitter(m, m.pair.messages)
	n.forward(m, m.sent)
}

// jitter follows from the seed, the pair and the message's number in it, and so from no other traffic.
func (n *network) jitter(m *message, number uint64) (total time.Duration) {
	const spread = 0x9e3779b97f4a7c15 // or seed 1's second message would be seed 2's first
	random := rand.New(rand.NewPCG(n.cluster.Seed+number*spread, uint64(m.from*maxRanks+m.to)))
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
			n.events.push(head, func() { n.reach(p, m) })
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
	n.events.push(done, func() { n.transmit(p) })
	m.tail = max(m.tail, done) + p.Latency
	n.forward(m, now+p.Latency)
}

// scheduleArrival is the one place that decides when a message arrives. The messages of a pair come here in order.
func (n *network) scheduleArrival(m *message) {
	m.arrived = max(m.tail+m.jitter, m.sent+leastDelay, m.pair.lastArrival)
	m.pair.lastArrival = m.arrived
	m.route = nil
	n.events.push(m.arrived, func() {
		n.arrived = append(n.arrived, m)
		n.transports[m.to].deliver(m)
		n.settle(m.from)
	})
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
	n.events.push(n.now()+delay, func() { n.settle(rank) })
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
