package testutil_test

import (
	"context"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// A flaw is a precaution that the author of an interconnect forgot.
type flaw int

const (
	flawless            flaw = iota
	readsPeersEarly          // it waits for the streams of its own card, and not for those of the others
	reusesOperandsEarly      // it recycles an operand that a peer has yet to read
	usesResultsEarly         // later ops do not wait for the peer that writes their operand
)

// An interconnect runs one collective natively on all the cards that it opens. The replicas exchange addresses on the
// host. The stream of replica 0 then reads every operand, and writes every result.
type interconnect struct {
	op      string
	flaw    flaw
	latency time.Duration // of each local op on its cards

	mu      sync.Mutex
	filling map[*collective.Group]*meeting // those that not all replicas have come to
}

type meeting struct {
	parties    []party // by replica; complete once full is closed
	missing    int
	full, done event
}

type party struct {
	card              *card
	ready             event // its stream has come to the collective
	operands, results []*allocation
}

func (link *interconnect) open() device {
	return &card{link: link, streams: map[uint64]*stream{}, spare: map[string][]*block{}}
}

func (link *interconnect) join(ctx context.Context, c *card, site customdevice.Site, op customdevice.Op, operands []*allocation) (buffers, error) {
	native, err := site.AgreeOnNative(ctx, op)
	if err != nil {
		return nil, err
	}
	if !native {
		return nil, customdevice.ErrDeclined
	}
	s := c.streamAt(site)
	own := party{card: c, operands: operands}
	own.ready = s.enqueue(func() {
		for _, a := range operands {
			await(site, a.written)
		}
	})
	for _, t := range op.Results {
		own.results = append(own.results, c.allocate(s, t))
	}
	c.pin(own.results)
	if link.flaw != reusesOperandsEarly {
		c.pin(operands)
	}
	m := link.arrive(site, own)
	select {
	case <-m.full:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if site.Replica == 0 {
		s.enqueue(func() { link.run(site, op, m) })
	}
	s.collectives = append(s.collectives, m.done)
	var results buffers
	for _, a := range own.results {
		a.written = m.done
		results = append(results, a)
	}
	return results, nil
}

// arrive needs only the group to find the meeting, since a vote lies between any two.
func (link *interconnect) arrive(site customdevice.Site, p party) *meeting {
	link.mu.Lock()
	defer link.mu.Unlock()
	if link.filling == nil {
		link.filling = map[*collective.Group]*meeting{}
	}
	m := link.filling[site.Group]
	if m == nil {
		m = &meeting{parties: make([]party, site.Replicas), missing: site.Replicas, full: make(event), done: make(event)}
		link.filling[site.Group] = m
	}
	m.parties[site.Replica] = p
	m.missing--
	if m.missing == 0 {
		delete(link.filling, site.Group)
		close(m.full)
	}
	return m
}

func (link *interconnect) run(site customdevice.Site, op customdevice.Op, m *meeting) {
	defer close(m.done)
	in := make([][]optest.Array, len(m.parties))
	for replica, p := range m.parties {
		if link.flaw != readsPeersEarly || p.card == m.parties[0].card {
			await(site, p.ready)
		}
		for _, a := range p.operands {
			in[replica] = append(in[replica], optest.From(a.load()))
		}
	}
	for replica, out := range kit.Must(optest.Lookup(op.Name)).Apply(op.Attrs, in) {
		for i, a := range m.parties[replica].results {
			a.store(out[i].Tensor())
		}
	}
}
