package testutil_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

const (
	us = time.Microsecond
	// A byte takes a nanosecond.
	gigabyte = 1e9
)

// A peer drives a raw transport, and panics if that fails.
type peer struct {
	*testutil.Rank
	ctx    context.Context
	buffer []byte
}

// send sends count messages of the given size.
func (p peer) send(to, count, size int) {
	for range count {
		kit.Must(0, p.Transport().Send(p.ctx, to, nil, p.buffer[:size]))
	}
}

// receive takes count messages, and passes over the news of ranks that have closed.
func (p peer) receive(count int) {
	for count > 0 {
		from, _, err := p.Transport().Receive(p.ctx, p.buffer)
		if from < 0 {
			panic(err)
		}
		if err == nil {
			count--
		}
	}
}

func simulatePeers(t *testing.T, cluster testutil.Cluster, program func(peer)) *testutil.Simulation {
	t.Helper()
	s, err := testutil.Simulate(t, cluster, func(ctx context.Context, r *testutil.Rank) error {
		program(peer{r, ctx, make([]byte, 10_000)})
		return nil
	})
	kit.OK(t, err)
	return s
}

func TestTheSimulatedTransportKeepsTheContract(t *testing.T) {
	link := testutil.Link{Latency: us, Bandwidth: gigabyte, Jitter: 500 * us}
	synctest.Test(t, func(t *testing.T) {
		stop := func() {}
		kit.OK(t, testutil.TestTransport(t.Context(), func(size int) (transports []collective.Transport, _ error) {
			stop()
			cluster := testutil.Cluster{Ranks: size, RanksPerMachine: 2, MachinesPerRack: 2, RankLink: link, MachineLink: link, RackLink: link}
			transports, stop = testutil.SimulatedTransports(t.Context(), cluster)
			return transports, nil
		}))
		stop()
	})
}

func TestTransfersTakeTheTimeOfTheirLinks(t *testing.T) {
	// Each flow is 100 messages of 10,000 bytes, which take 1 ms at a gigabyte a second.
	type flow struct{ from, to int }
	const ms = time.Millisecond
	fast := testutil.Link{Bandwidth: gigabyte}
	slow := testutil.Link{Bandwidth: gigabyte / 4}
	latencies := testutil.Cluster{RankLink: testutil.Link{Latency: us}, MachineLink: testutil.Link{Latency: 10 * us}, RackLink: testutil.Link{Latency: 100 * us}}
	for _, c := range []struct {
		name    string
		cluster testutil.Cluster
		flows   []flow
		want    time.Duration
	}{
		{"a free network", testutil.Cluster{}, []flow{{0, 7}}, time.Nanosecond},
		{"latency within a machine", latencies, []flow{{0, 1}}, 2 * us},
		{"latency within a rack", latencies, []flow{{0, 2}}, 22 * us},
		{"latency between racks", latencies, []flow{{0, 4}}, 222 * us},
		{"six links are pipelined", testutil.Cluster{RankLink: fast, MachineLink: fast, RackLink: fast}, []flow{{0, 4}}, ms},
		{"the slowest link decides", testutil.Cluster{RankLink: fast, MachineLink: slow, RackLink: fast}, []flow{{0, 4}}, 4 * ms},
		{"links are full duplex", testutil.Cluster{MachineLink: fast}, []flow{{0, 2}, {2, 0}}, ms},
		{"separate links", testutil.Cluster{MachineLink: fast}, []flow{{0, 2}, {4, 6}}, ms},
		{"ranks share their machine's link", testutil.Cluster{MachineLink: fast}, []flow{{0, 2}, {1, 4}}, 2 * ms},
		{"machines share their rack's link", testutil.Cluster{MachineLink: fast, RackLink: fast}, []flow{{0, 4}, {2, 6}}, 2 * ms},
		{"incast", testutil.Cluster{MachineLink: fast}, []flow{{2, 0}, {4, 0}, {6, 0}}, 3 * ms},
		{"incast within a machine", testutil.Cluster{RankLink: fast}, []flow{{1, 0}, {2, 0}}, 2 * ms},
		{"a slow rank", testutil.Cluster{RankLinks: map[int]testutil.Link{1: slow}}, []flow{{0, 1}}, 4 * ms},
		{"a slow machine", testutil.Cluster{MachineLink: fast, MachineLinks: map[int]testutil.Link{1: slow}}, []flow{{0, 3}}, 4 * ms},
		{"past a slow machine", testutil.Cluster{MachineLink: fast, MachineLinks: map[int]testutil.Link{1: slow}}, []flow{{0, 4}}, ms},
		{"a slow rack", testutil.Cluster{RackLinks: map[int]testutil.Link{1: slow}}, []flow{{0, 4}}, 4 * ms},
	} {
		t.Run(c.name, func(t *testing.T) {
			c.cluster.Ranks, c.cluster.RanksPerMachine, c.cluster.MachinesPerRack = 8, 2, 2
			s := simulatePeers(t, c.cluster, func(p peer) {
				expected := 0
				for _, f := range c.flows {
					if f.from == p.Index() {
						p.send(f.to, 100, 10_000)
					}
					if f.to == p.Index() {
						expected += 100
					}
				}
				p.receive(expected)
			})
			kit.Equal(t, s.Total().Time, c.want)
			kit.Equal(t, s.Total().Rounds, 1)
		})
	}
}

func TestSendersShareALinkEvenly(t *testing.T) {
	var took time.Duration
	simulatePeers(t, testutil.Cluster{Ranks: 4, RanksPerMachine: 2, MachineLink: testutil.Link{Bandwidth: gigabyte}}, func(p peer) {
		switch p.Index() {
		case 0:
			p.send(2, 1000, 10_000)
		case 2:
			p.receive(1000)
		case 1:
			time.Sleep(time.Millisecond)
			p.send(3, 1000, 1000)
		case 3:
			time.Sleep(time.Millisecond)
			start := time.Now()
			p.receive(1000)
			took = time.Since(start)
		}
	})
	if (took - 2*time.Millisecond).Abs() > 20*us {
		t.Errorf("a megabyte took %v beside a larger transfer; want 2ms, at half of the link's bandwidth", took)
	}
}

func TestARingAndATreeTakeTheTextbooksTimes(t *testing.T) {
	const ranks, depth, size = 16, 4, 10_000
	const alpha, beta = 6 * us, size * time.Nanosecond
	cluster := testutil.Cluster{Ranks: ranks, MachineLink: testutil.Link{Latency: alpha / 2, Bandwidth: gigabyte}}

	ring := simulatePeers(t, cluster, func(p peer) {
		for range 2 * (ranks - 1) {
			p.send((p.Index()+1)%ranks, 1, size)
			p.receive(1)
		}
	}).Total()
	kit.Equal(t, ring.Time, 2*(ranks-1)*(alpha+beta))
	kit.Equal(t, ring.Rounds, 2*(ranks-1))
	kit.Equal(t, ring.BytesByRank, slices.Repeat([]int64{2 * (ranks - 1) * size}, ranks))

	tree := simulatePeers(t, cluster, func(p peer) {
		if p.Index() > 0 {
			p.receive(1)
		}
		for distance := ranks / 2; distance > 0; distance /= 2 {
			if p.Index()%(2*distance) == 0 {
				p.send(p.Index()+distance, 1, size)
			}
		}
	}).Total()
	kit.Equal(t, tree.Time, depth*(alpha+beta))
	kit.Equal(t, tree.Rounds, depth)
	kit.Equal(t, tree.Messages, ranks-1)
}

func TestJitterFollowsFromTheSeedAlone(t *testing.T) {
	const latency, jitter = 10 * us, 5 * us
	delays := func(seed uint64, noise int) (delays []time.Duration) {
		cluster := testutil.Cluster{Ranks: 3, MachineLink: testutil.Link{Latency: latency, Jitter: jitter}, Seed: seed}
		simulatePeers(t, cluster, func(p peer) {
			for range 20 {
				start := time.Now()
				switch p.Index() {
				case 0:
					p.send(2, noise, 1)
					p.send(1, 1, 1)
				case 1:
					p.receive(1)
					delays = append(delays, time.Since(start))
				}
				time.Sleep(time.Second - time.Since(start))
			}
		})
		return delays
	}
	first := delays(1, 0)
	if least, most := slices.Min(first), slices.Max(first); least < 2*latency || most > 2*(latency+jitter) || most-least < jitter/2 {
		t.Errorf("the delays go from %v to %v; want them spread from %v to %v", least, most, 2*latency, 2*(latency+jitter))
	}
	kit.Equal(t, delays(1, 3), first)
	if slices.Equal(delays(2, 0), first) {
		t.Error("another seed gave the same delays")
	}
}

func TestARunRepeatsExactly(t *testing.T) {
	link := testutil.Link{Latency: us, Bandwidth: gigabyte, Jitter: us}
	cluster := testutil.Cluster{Ranks: 8, RanksPerMachine: 2, MachinesPerRack: 2, MachineLink: link, RackLink: link}
	allToAll := func(p peer) {
		for range 3 {
			for shift := 1; shift < 8; shift++ {
				p.send((p.Index()+shift)%8, 1, 1000*(1+p.Index()))
			}
			p.receive(7)
		}
	}
	first := simulatePeers(t, cluster, allToAll).Total()
	for range 10 {
		kit.Equal(t, simulatePeers(t, cluster, allToAll).Total(), first)
	}
}

func TestNewsOfAClosingTakesALatency(t *testing.T) {
	s := simulatePeers(t, testutil.Cluster{Ranks: 2, MachineLink: testutil.Link{Latency: us}}, func(p peer) {
		if p.Index() == 1 {
			from, _, err := p.Transport().Receive(p.ctx, p.buffer)
			kit.Equal(t, from, 0)
			kit.Error(t, err, io.EOF)
		}
	})
	kit.Equal(t, s.Total(), testutil.Measurement{Time: 2 * us, BytesByRank: []int64{0, 0}})
}

func TestTheSimulatedTransportRefusesMisuse(t *testing.T) {
	simulatePeers(t, testutil.Cluster{Ranks: 2}, func(p peer) {
		transport, other := p.Transport(), 1-p.Index()
		for _, to := range []int{-1, p.Index(), 2} {
			kit.Error(t, transport.Send(p.ctx, to, nil, nil), tensor.InvalidArgument, fmt.Sprint("to rank ", to))
		}
		kit.Error(t, transport.Send(p.ctx, other, []byte{0}, make([]byte, collective.MaxMessage)), tensor.InvalidArgument, "in parts")
		p.send(other, 1, 2)
		_, _, err := transport.Receive(p.ctx, p.buffer[:1])
		kit.Error(t, err, tensor.InvalidArgument, "does not fit")
		kit.Must(0, transport.Close())
		kit.Error(t, transport.Send(p.ctx, other, nil, nil), tensor.FailedPrecondition, "closed")
		_, _, err = transport.Receive(p.ctx, p.buffer)
		kit.Error(t, err, tensor.FailedPrecondition, "closed")
	})
}

func TestSendsOfOneMomentTakeTheirTurnsWhicheverGoroutineCameFirst(t *testing.T) {
	for _, order := range [][]int{{3, 1, 2}, {2, 3, 1}} {
		var sizes []int
		simulatePeers(t, testutil.Cluster{Ranks: 2}, func(p peer) {
			var senders sync.WaitGroup
			defer senders.Wait()
			for _, size := range order {
				if p.Index() == 0 {
					senders.Go(func() { p.send(1, 1, size) })
					continue
				}
				_, got, err := p.Transport().Receive(p.ctx, p.buffer)
				kit.OK(t, err)
				sizes = append(sizes, got)
			}
		})
		kit.Equal(t, sizes, []int{1, 2, 3})
	}
}
