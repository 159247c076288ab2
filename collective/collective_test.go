package collective_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type (
	comm   = *collective.Comm
	member = func(context.Context, comm) error
	runner = func(context.Context, int, member, ...collective.Option) error
)

func overMemory(ctx context.Context, size int, m member, options ...collective.Option) error {
	return collective.RunOver(ctx, testutil.MemoryTransports(size), m, options...)
}

var backends = map[string]runner{"shared": collective.Run, "transport": overMemory, "two ends": overTwoEnds, "uneven ends": overUnevenEnds, "version 1": overVersion1}

// onEachBackend runs a test on each backend, on a fake clock.
func onEachBackend(t *testing.T, test func(*testing.T, runner)) {
	for name, run := range backends {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, run) }) })
	}
}

// promptly runs members that must succeed without any time passing.
func promptly(t *testing.T, run runner, size int, m member) {
	t.Helper()
	start := time.Now()
	kit.OK(t, run(t.Context(), size, m))
	kit.Equal(t, time.Since(start), 0)
}

func reduced[T tensor.Element](t *testing.T, run runner, reduction collective.Reduction, want T, values ...T) {
	t.Helper()
	for i, length := range []int{1, 10_001} {
		kit.OK(t, run(t.Context(), len(values), func(ctx context.Context, c comm) error {
			time.Sleep(time.Duration([]int{c.Rank(), c.Size() - c.Rank()}[i])) // sets the order of arrival
			data := slices.Repeat(values[c.Rank():][:1], length)
			err := collective.AllReduce(ctx, c, data, data, reduction)
			if j := slices.IndexFunc(data, func(got T) bool { return got != want && (got == got || want == want) }); j >= 0 { //nolint:gocritic // finds NaN
				t.Errorf("the %v of %v is %v at offset %d, want %v", reduction, values, data[j], j, want)
			}
			return err
		}))
	}
}

func TestAllReduceCombinesEveryMembersValues(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		reduced[float32](t, run, collective.Sum, 3, 1, 2)
		reduced[float32](t, run, collective.Sum, 2, -1.5, 3.5)
		for reduction, want := range map[collective.Reduction]float32{collective.Product: 63, collective.Min: 7, collective.Max: 9, collective.Mean: 8} {
			reduced(t, run, reduction, want, 7, 9)
		}
	})
}

func TestSumsFollowOneTreeAtAnyOffsetAndInAnyOrder(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		reduced[float32](t, run, collective.Sum, 1, 16777216, 1, 1, -16777216)
		reduced[float32](t, run, collective.Sum, 1, 16777216, 1, -16777216, 1)
	})
}

// Which of two NaNs a sum keeps depends on the order of its operands.
func TestTwoMembersGetTheSameBitsWhicheverComesLast(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var sums [2][2]uint32
		for last := range sums {
			kit.OK(t, collective.Run(t.Context(), 2, func(ctx context.Context, c comm) error {
				if c.Rank() == last {
					time.Sleep(time.Second)
				}
				data := []float32{math.Float32frombits(0x7fc00001 + uint32(c.Rank()))}
				err := collective.AllReduce(ctx, c, data, data, collective.Sum)
				sums[last][c.Rank()] = math.Float32bits(data[0])
				return err
			}))
		}
		first := sums[0][0]
		kit.Equal(t, sums, [2][2]uint32{{first, first}, {first, first}})
	})
}

func TestNaNsHalvesAndIntegersReduceAsPromised(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		for holder := range 3 {
			values := []float64{1, 2, 3}
			values[holder] = math.NaN()
			reduced(t, run, collective.Min, math.NaN(), values...)
			reduced(t, run, collective.Max, math.NaN(), values...)
		}
		for _, x := range []tensor.F16{tensor.NewF16(40000), tensor.NewF16(0x1p-24)} {
			reduced(t, run, collective.Mean, x, x, x, x, x)
		}
		reduced(t, run, collective.Sum, tensor.NewBF16(258), tensor.NewBF16(256), tensor.NewBF16(1), tensor.NewBF16(1))
		reduced[int32](t, run, collective.Sum, math.MinInt32, math.MaxInt32, 1)
		kit.Error(t, run(t.Context(), 2, func(ctx context.Context, c comm) error {
			return collective.AllReduce(ctx, c, []int32{0}, []int32{1}, collective.Mean)
		}), tensor.InvalidArgument, "rounded")
	})
}

func TestUnevenPartsWork(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 3, func(ctx context.Context, c comm) error {
			own := func(parts ...[]int32) []int32 { return parts[c.Rank()] }
			whole := []int32{1, 2, 3, 4, 5}
			kit.Equal(t, kit.Must(collective.AllGather(ctx, c, nil, own(whole[:2], nil, whole[2:3]))), whole[:3])
			kit.Equal(t, kit.Must(collective.ReduceScatter(ctx, c, nil, whole, collective.Sum)), own([]int32{3, 6}, []int32{9, 12}, []int32{15}))
			kit.Equal(t, kit.Must(collective.Scatter(ctx, c, nil, whole, 1, collective.WithCounts([]int{0, 4, 1}))), own(whole[:0], whole[:4], whole[4:]))
			kit.Equal(t, kit.Must(collective.AllToAll(ctx, c, nil, whole[:c.Rank()], collective.WithCounts([]int{0, 0, c.Rank()}))), own(whole[:0], whole[:0], []int32{1, 1, 2}))
			return nil
		})
	})
}

func TestSubgroupsAreRankedByKeyAndIndependent(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 6, func(ctx context.Context, c comm) error {
			sub := kit.Must(collective.Split(ctx, c, []int{0, 7, 0, -1, 7, 0}[c.Rank()], -c.Rank()/2))
			if want := [][]int64{{5, 2, 0}, {4, 1}, {5, 2, 0}, nil, {4, 1}, {5, 2, 0}}[c.Rank()]; sub == nil {
				kit.Equal(t, want, nil)
			} else {
				kit.Equal(t, kit.Must(collective.AllGather(ctx, sub, nil, []int64{int64(c.Rank())})), want)
				sub.Leave(nil)
				kit.Error(t, collective.Barrier(ctx, sub), tensor.FailedPrecondition, "has left")
			}
			return collective.Barrier(ctx, c)
		})
	})
}

func TestSendsAreOrderedAndUnbufferedAndABarrierHolds(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		start := time.Now()
		kit.OK(t, run(t.Context(), 3, func(ctx context.Context, c comm) error {
			for i := range int32(3) {
				values := []int32{i * int32(1-c.Rank())}
				if c.Rank() == 0 {
					kit.OK(t, collective.Send(ctx, c, values, 1))
					kit.Equal(t, time.Since(start), time.Duration(i+1)*time.Second)
				} else if c.Rank() == 1 {
					time.Sleep(time.Second)
					kit.OK(t, collective.Receive(ctx, c, values, 0))
					kit.Equal(t, values[0], i)
				}
			}
			kit.Error(t, collective.Send(ctx, c, []bool{}, c.Rank()), tensor.InvalidArgument, "another")
			defer func() { kit.Equal(t, time.Since(start), 3*time.Second) }()
			return collective.Barrier(ctx, c)
		}))
	})
}

func TestStartedCallsOverlapAndKeepTheirOrder(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		started := make(chan struct{})
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			a, b := []int32{1}, []int32{10}
			sum := func(values []int32) func(comm) error {
				return func(c comm) error { return collective.AllReduce(ctx, c, values, values, collective.Sum) }
			}
			if c.Rank() == 0 {
				first, second := collective.Start(c, sum(a)), collective.Start(c, sum(b))
				close(started) // the other member has not begun
				kit.OK(t, collective.Barrier(ctx, c))
				kit.OK(t, errors.Join(second.Wait(), first.Wait(), first.Wait()))
			} else {
				<-started
				kit.OK(t, errors.Join(sum(a)(c), sum(b)(c), collective.Barrier(ctx, c)))
			}
			kit.Equal(t, [][]int32{a, b}, [][]int32{{2}, {20}})
			return nil
		})
		kit.Error(t, run(t.Context(), 2, func(ctx context.Context, c comm) error {
			collective.Start(c, func(c comm) error { return collective.Broadcast(ctx, c, []bool{}, c.Rank()) })
			return nil
		}), tensor.InvalidArgument, "not waited for")
	})
}

func TestSeveralTensorsReduceAsOne(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 3, func(ctx context.Context, c comm) error {
			of := func(n int) (tensors []*tensor.Tensor) {
				for _, v := range []any{float32(n), [][]int{{n}, {2 * n}}, slices.Repeat([]float32{float32(n)}, 300_000), []float32{float32(-n)}, []int8{}} {
					tensors = append(tensors, kit.Must(tensor.From(v)))
				}
				return tensors
			}
			tensors := of(c.Rank() + 1)
			kit.OK(t, collective.AllReduceTensors(ctx, c, tensors, tensors, collective.Sum))
			kit.Equal(t, tensors, of(6))
			twice := []*tensor.Tensor{tensors[0], tensors[0]}
			kit.Error(t, collective.AllReduceTensors(ctx, c, twice, twice, collective.Sum), tensor.InvalidArgument, "overlaps")
			return nil
		})
	})
}

func TestASteadyAllReduceAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes pools forget")
	}
	const runs = 200
	for _, length := range []int{1, 100_000} {
		kit.OK(t, collective.Run(t.Context(), 3, func(ctx context.Context, c comm) error {
			data := make([]float32, length)
			call := func() {
				if err := collective.AllReduce(ctx, c, data, data, collective.Mean, collective.WithLabel("w")); err != nil {
					t.Error(err)
				}
			}
			if c.Rank() == 0 {
				kit.Equal(t, testing.AllocsPerRun(runs, call), 0) // counts the other members' too
			}
			for i := 0; c.Rank() > 0 && i <= runs; i++ {
				call()
			}
			return nil
		}))
	}
}

// BenchmarkCrowd reports how many times as long 16 members take to reduce 1 MiB each as two take to copy all that.
func BenchmarkCrowd(b *testing.B) {
	const members, repeats = 16, 20
	var in, out [members][]float32
	for i := range members {
		in[i], out[i] = slices.Repeat([]float32{1}, 1<<18), make([]float32, 1<<18)
	}
	timed := func(size int, work func(context.Context, comm)) float64 {
		start := time.Now()
		kit.OK(b, collective.Run(b.Context(), size, func(ctx context.Context, c comm) error {
			for range repeats {
				work(ctx, c)
			}
			return nil
		}))
		return float64(time.Since(start))
	}
	var ratios []float64
	for b.Loop() {
		copying := timed(2, func(_ context.Context, c comm) {
			for i := c.Rank(); i < members; i += 2 {
				copy(out[i], in[i])
			}
		})
		ratios = append(ratios, timed(members, func(ctx context.Context, c comm) {
			kit.OK(b, collective.AllReduce(ctx, c, out[c.Rank()], in[c.Rank()], collective.Sum))
		})/copying)
	}
	slices.Sort(ratios)
	b.ReportMetric(ratios[len(ratios)/2], "copies")
}

func TestOutputsTooLargeForTheCacheAreRight(t *testing.T) {
	t.Parallel()
	kit.OK(t, collective.Run(t.Context(), 3, func(ctx context.Context, c comm) error {
		in := slices.Repeat([]int32{1, 2, 3}, 400_001)
		out := make([]int32, len(in)+c.Rank())[c.Rank():]
		err := collective.AllReduce(ctx, c, out, in, collective.Sum)
		kit.Equal(t, slices.Equal(out, slices.Repeat([]int32{3, 6, 9}, 400_001)), true)
		return err
	}))
}
