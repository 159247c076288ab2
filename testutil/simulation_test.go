package testutil_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestAPartIsMeasuredWithoutTheRest(t *testing.T) {
	const ranks = 8
	cluster := testutil.Cluster{Ranks: ranks, RanksPerMachine: 2, MachinesPerRack: 2, RankLink: testutil.Link{Latency: us}}
	s := simulatePeers(t, cluster, func(p peer) {
		for step := range 10 {
			p.Mark(fmt.Sprint(step))
			kit.Must(0, p.Compute(p.ctx, "step", 10*us))
			p.send((p.Index()+1)%ranks, 1, 1+p.Index())
			p.receive(1)
		}
	})
	kit.Equal(t, kit.Must(s.Between("3", "8")), testutil.Measurement{
		Time: 5 * 12 * us, Rounds: 5, Messages: 5 * ranks, Bytes: 5 * 36, BytesByRank: []int64{5, 10, 15, 20, 25, 30, 35, 40},
		BytesWithinMachines: 5 * (1 + 3 + 5 + 7), BytesBetweenMachines: 5 * (2 + 6), BytesBetweenRacks: 5 * (4 + 8),
	})
	kit.Equal(t, s.Total().Rounds, 10)
}

func TestRoundsLeaveOutWhatNobodyReceives(t *testing.T) {
	s := simulatePeers(t, testutil.Cluster{Ranks: 2}, func(p peer) {
		for range 5 {
			p.send(1-p.Index(), 1, 1)
			time.Sleep(us)
		}
	})
	kit.Equal(t, s.Total().Rounds, 0)
}

func TestRoundsSeeAChainBesideALongerOneBeforeIt(t *testing.T) {
	s := simulatePeers(t, testutil.Cluster{Ranks: 4}, func(p peer) {
		exchange := func(times int) {
			for range times {
				p.send(p.Index()^1, 1, 1)
				p.receive(1)
			}
		}
		if p.Index() < 2 {
			exchange(10)
		}
		time.Sleep(time.Second)
		p.Mark("start")
		if p.Index() >= 2 {
			time.Sleep(time.Second)
			exchange(3)
		}
		p.Mark("end")
	})
	kit.Equal(t, kit.Must(s.Between("start", "end")).Rounds, 3)
}

func TestBetweenNeedsEachMarkOnceAndInOrder(t *testing.T) {
	s := simulatePeers(t, testutil.Cluster{Ranks: 2}, func(p peer) {
		for _, name := range []string{"a", "b", "twice", "twice", fmt.Sprint("own ", p.Index())} {
			p.Mark(name)
		}
	})
	for _, c := range [][3]string{{"a", "own 0", "rank 1 never marked"}, {"twice", "b", "more than once"}, {"b", "a", "earlier mark first"}} {
		_, err := s.Between(c[0], c[1])
		kit.Error(t, err, tensor.InvalidArgument, c[2])
	}
}

func TestDisseminationOnAThousandRanks(t *testing.T) {
	const ranks, depth = 1024, 10
	total := simulatePeers(t, testutil.Cluster{Ranks: ranks, MachineLink: testutil.Link{Latency: us}}, func(p peer) {
		for round := range depth {
			p.send((p.Index()+1<<round)%ranks, 1, 1)
			p.receive(1)
		}
	}).Total()
	kit.Equal(t, total.Time, depth*2*us)
	kit.Equal(t, total.Rounds, depth)
}

func TestWithLatencyAloneCollectivesTakeTheirRounds(t *testing.T) {
	const ranks = 37
	cluster := testutil.Cluster{Ranks: ranks, MachineLink: testutil.Link{Latency: us}}
	s, err := testutil.Simulate(t, cluster, func(ctx context.Context, r *testutil.Rank) error {
		return collective.RunOver(ctx, []collective.Transport{r.Transport()}, func(ctx context.Context, c *collective.Comm) error {
			r.Mark("start")
			for range 3 {
				sum := []int32{1}
				if err := collective.AllReduce(ctx, c, sum, sum, collective.Sum); err != nil {
					return err
				}
				kit.Equal(t, sum, []int32{ranks})
			}
			r.Mark("end")
			return nil
		})
	})
	kit.OK(t, err)
	m := kit.Must(s.Between("start", "end"))
	kit.Equal(t, m.Time, time.Duration(m.Rounds)*2*us)
}

func TestTheTimelineShowsComputeAndMessages(t *testing.T) {
	s := simulatePeers(t, testutil.Cluster{Ranks: 2, MachineLink: testutil.Link{Latency: us}, Slowdowns: map[int]float64{1: 3}}, func(p peer) {
		p.Mark("start")
		kit.Must(0, p.Compute(p.ctx, "work", us))
		if p.Index() == 0 {
			p.send(1, 2, 7)
		} else {
			p.receive(2)
		}
	})
	var file bytes.Buffer
	kit.OK(t, s.WriteTrace(&file))
	start := kit.Span{Name: "start", Category: "mark"}
	message := kit.Span{Name: "to rank 1", Category: "message", Start: 1000, End: 3000, Args: map[string]any{"bytes": 7.0}}
	kit.Equal(t, kit.ReadTrace(t, file.Bytes()), map[string][]kit.Span{
		"rank 0 compute":      {start, {Name: "work", Category: "compute", End: 1000}},
		"rank 0 messages":     {message},
		"rank 0 messages (2)": {message},
		"rank 1 compute":      {start, {Name: "work", Category: "compute", End: 3000}},
	})
	kit.Error(t, s.WriteTrace(nil), tensor.InvalidArgument, "writer")
}

func TestAFailingRankEndsTheSimulation(t *testing.T) {
	errBroken := errors.New("broken")
	for _, c := range []struct {
		name  string
		fail  func(context.Context, *testutil.Rank) error
		want  error
		words string
	}{
		{"error", func(context.Context, *testutil.Rank) error { return errBroken }, errBroken, "rank 1: broken"},
		{"panic", func(context.Context, *testutil.Rank) error { panic(errBroken) }, errBroken, "rank 1: panic"},
		{"Goexit", func(context.Context, *testutil.Rank) error { runtime.Goexit(); return nil }, tensor.Internal, "Goexit"},
		{"negative time", func(ctx context.Context, r *testutil.Rank) error { return r.Compute(ctx, "x", -us) }, tensor.InvalidArgument, "time of x"},
		{"deadlock", func(context.Context, *testutil.Rank) error { return nil }, tensor.DeadlineExceeded, "ranks [0 2] had not returned"},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := testutil.Simulate(t, testutil.Cluster{Ranks: 3}, func(ctx context.Context, r *testutil.Rank) error {
				if r.Index() == 1 {
					return c.fail(ctx, r)
				}
				return kit.Block(ctx)
			})
			kit.Error(t, err, c.want, c.words)
		})
	}
}

func TestSimulateRefusesWhatItCannotRun(t *testing.T) {
	idle := func(context.Context, *testutil.Rank) error { return nil }
	for words, cluster := range map[string]testutil.Cluster{
		"0 ranks":                       {},
		"RanksPerMachine is -1":         {Ranks: 2, RanksPerMachine: -1},
		"MachineLink.Latency is -1µs":   {Ranks: 2, MachineLink: testutil.Link{Latency: -us}},
		"RackLink.Bandwidth is NaN":     {Ranks: 2, RackLink: testutil.Link{Bandwidth: math.NaN()}},
		"RankLinks[1].Jitter is -1µs":   {Ranks: 2, RankLinks: map[int]testutil.Link{1: {Jitter: -us}}},
		"MachineLinks[1] is not in the": {Ranks: 2, RanksPerMachine: 2, MachineLinks: map[int]testutil.Link{1: {}}},
		"Slowdowns[0] is 0":             {Ranks: 2, Slowdowns: map[int]float64{0: 0}},
		"Slowdowns[2] is not in the":    {Ranks: 2, Slowdowns: map[int]float64{2: 1}},
		"Processor.FLOPS is -1":         {Ranks: 2, Processor: testutil.Processor{FLOPS: -1}},
	} {
		_, err := testutil.Simulate(t, cluster, idle)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
	_, err := testutil.Simulate(t, testutil.Cluster{Ranks: 1}, nil)
	kit.Error(t, err, tensor.InvalidArgument, "program")
	synctest.Test(t, func(t *testing.T) {
		_, err := testutil.Simulate(t, testutil.Cluster{Ranks: 1}, idle)
		kit.Error(t, err, tensor.FailedPrecondition, "outside any bubble")
	})
}
