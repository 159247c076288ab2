package mpi_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/collective/mpi"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

const asRank = "as-rank"

// TestMain lets a launcher start this binary as a rank, whose program panics if something is wrong.
func TestMain(m *testing.M) {
	if len(os.Args) < 3 || os.Args[1] != asRank {
		goleak.VerifyTestMain(m)
		return
	}
	var options []mpi.Option
	if os.Args[2] == "native" {
		options = append(options, mpi.WithNativeAllReduce())
	}
	ctx, job := context.Background(), kit.Must(mpi.Init(options...))
	switch os.Args[2] {
	case "proxy":
		serveProxy(job, os.Args[3])
	case "abandon":
		abandonASend(ctx, job)
	case "settings":
		printSettings()
	default:
		kit.Must(0, collective.RunOver(ctx, []collective.Transport{job.Transport()}, programs[os.Args[2]]))
	}
	kit.Must(0, errors.Join(job.Finalize(ctx), job.Finalize(ctx)))
	_, err := mpi.Init()
	expect(err, tensor.FailedPrecondition, "already")
	expect(job.Transport().Send(ctx, 0, []byte{1}, nil), tensor.FailedPrecondition, "finalized")
}

func onEachMPI(t *testing.T, test func(*testing.T, kit.Launcher)) {
	for name, launch := range kit.MPIs {
		t.Run(name, func(t *testing.T) { test(t, launch) })
	}
}

func runRanks(t *testing.T, launch kit.Launcher, ranks int, args ...string) {
	if out, err := launch(t, ranks, append([]string{os.Args[0], asRank}, args...)...).CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, out)
	}
}

func expect(err error, code tensor.Code, words string) {
	if tensor.CodeOf(err) != code || !strings.Contains(fmt.Sprint(err), words) {
		panic(fmt.Sprintf("got %v, want %v with %q", err, code, words))
	}
}

// sums checks an all-reduce that is small, and one that takes several messages.
func sums(ctx context.Context, c *collective.Comm, reduction collective.Reduction, want float32, values ...float32) {
	for _, length := range []int{1, 1_200_001} {
		data := slices.Repeat(values[c.Rank():][:1], length)
		kit.Must(0, collective.AllReduce(ctx, c, data, data, reduction))
		if i := slices.IndexFunc(data, func(got float32) bool { return math.Float32bits(got) != math.Float32bits(want) }); i >= 0 {
			panic(fmt.Sprintf("the %v of %v is %v at offset %d", reduction, values, data[i], i))
		}
	}
}

var programs = map[string]func(context.Context, *collective.Comm) error{
	"tree": func(ctx context.Context, c *collective.Comm) error {
		sums(ctx, c, collective.Sum, 1, 16777216, 1, 1, -16777216)
		sums(ctx, c, collective.Sum, 1, 16777216, 1, -16777216, 1)
		return nil
	},
	"panic": func(ctx context.Context, c *collective.Comm) error { // UCX would take over SIGSEGV
		var nowhere *error
		expect(collective.Run(ctx, 1, func(context.Context, *collective.Comm) error { return *nowhere }), tensor.Internal, "nil pointer")
		return collective.Barrier(ctx, c)
	},
	"native": func(ctx context.Context, c *collective.Comm) error {
		nan := float32(math.NaN())
		sums(ctx, c, collective.Sum, 10, 1, 2, 3, 4)
		sums(ctx, c, collective.Product, 24, 1, 2, 3, 4)
		sums(ctx, c, collective.Max, nan, 1, nan, 3, 4)
		own := make([]int32, c.Rank())
		expect(collective.AllReduce(ctx, c, own, own, collective.Sum), tensor.InvalidArgument, "member 3 asked for")
		return nil
	},
	"failures": func(ctx context.Context, c *collective.Comm) error {
		expect(collective.Barrier(ctx, c, collective.WithLabel(fmt.Sprint(c.Rank()/3))), tensor.InvalidArgument, `member 3 asked for barrier labelled "1"`)
		own, cancel := context.WithCancel(ctx)
		defer cancel()
		if c.Rank() == 2 {
			cancel()
		}
		stale := make([]float32, 1_200_001)
		expect(collective.AllReduce(own, c, stale, stale, collective.Sum), tensor.Canceled, "member 2 gave up")
		sums(ctx, c, collective.Mean, 2.5, 1, 2, 3, 4)
		if c.Rank() == 1 {
			c.Leave(errors.New("out of paper"))
			return nil
		}
		expect(collective.Barrier(ctx, c), tensor.Aborted, "member 1 failed: out of paper")
		return nil
	},
}

func TestRealRanksFollowTheTreeAndSurviveFailures(t *testing.T) {
	t.Parallel()
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) {
		for name := range programs {
			runRanks(t, launch, 4, name)
		}
	})
}
