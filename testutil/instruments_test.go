package testutil_test

import (
	"context"
	"fmt"
	"math"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestTriggersPickTheCallsTheyName(t *testing.T) {
	struck := func(at testutil.Trigger) (calls []int) {
		d := testutil.Inject(kit.CPU(t, 0), at, func(ctx context.Context, c call, next next) (buffers, error) {
			calls = append(calls, c.Site.Index)
			return next(ctx, c)
		})
		kit.Run(t, d, func(s *ops.Scope) {
			for range 50 {
				ops.Neg(s, ops.Const(s, 1))
			}
		})
		kit.Equal(t, d.Strikes(), len(calls))
		return calls
	}
	kit.Equal(t, struck(testutil.AtCall(3)), []int{2})
	kit.Equal(t, struck(testutil.AtOp("Neg", 2)), []int{3})
	kit.Equal(t, len(struck(testutil.AtEvery("Upload"))), 50)
	seeded := struck(testutil.AtRandom(1, 0.2))
	kit.Equal(t, struck(testutil.AtRandom(1, 0.2)), seeded)
	if len(seeded) < 10 || len(seeded) > 30 || slices.Equal(struck(testutil.AtRandom(2, 0.2)), seeded) {
		t.Errorf("the seed picked %v", seeded)
	}
}

func TestABitFlipsInUploadsResultsAndDownloads(t *testing.T) {
	for _, inner := range []device{kit.CPU(t, 0), &kit.CopyOnly{}, kit.Async(t, kit.CPU(t, 1))} {
		for _, name := range []string{"Upload", "Alias", "Abs", "Download"} {
			kit.Run(t, testutil.Inject(inner, testutil.AtEvery(name), testutil.FlipBit(64+33)), func(s *ops.Scope) {
				kit.Is(t, ops.Abs(s, ops.Copy(s, ops.Const(s, []int32{1, 1}))), []int32{1, 3})
				kit.Is(t, ops.Abs(s, ops.Const(s, []int32{})), []int32{})
			})
		}
	}
	kit.Run(t, testutil.Inject(kit.CPU(t, 0), testutil.AtCall(1), testutil.FlipBit(3)), func(s *ops.Scope) {
		kit.Is(t, ops.Const(s, []bool{true, true}), []bool{true, false})
	})
}

func TestADelayEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, start := testutil.Inject(kit.CPU(t, 0), testutil.AtEvery("Iota"), testutil.Delay(time.Minute)), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
		defer cancel()
		err := ops.Run(ctx, d, func(s *ops.Scope) error { kit.Is(t, ops.Iota(s, 1), []int{0}); return ops.Iota(s, 1).Err() })
		kit.Error(t, err, context.DeadlineExceeded)
		kit.Equal(t, time.Since(start), 90*time.Second)
	})
}

// here returns the caller's line, as errors give it.
func here() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", filepath.Base(file), line)
}

func mentions(t *testing.T, err error, words ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one about %q", words)
	}
	kit.Error(t, err, err, words...)
}

func TestTheTrackerNamesTheLineThatMadeALeak(t *testing.T) {
	tracker := testutil.TrackBuffers(kit.CPU(t, 0))
	var kept ops.Handle
	var line string
	kit.Run(t, kit.Over(t, tracker), func(s *ops.Scope) { kept, line = s.Keep(ops.Neg(s, ops.Const(s, kit.M))), here() })
	mentions(t, tracker.Err(), "1 leaked", "float32[2,2] from Neg at testutil/"+line+" was never freed")
	kept.Release()
	kit.OK(t, tracker.Err())
	kit.Equal(t, tracker.Live(), 0)

	hasty := customdevice.Intercept(tracker, func(ctx context.Context, c call, next next) (buffers, error) {
		if c.Name() == "Neg" {
			kit.Must(next(ctx, call{Method: customdevice.MethodFree, Operands: c.Operands}))
		}
		return next(ctx, c)
	})
	kit.Error(t, kit.Try(t, hasty, func(s *ops.Scope) { _, line = ops.Neg(s, ops.Iota(s, 2)), here() }), tensor.FailedPrecondition)
	mentions(t, tracker.Err(), "0 leaked", "int64[2] from Iota at testutil/"+line+" was freed twice", "and then used by Neg")
}

func TestTheFirstNonFiniteValueIsReported(t *testing.T) {
	for _, d := range []device{
		testutil.StopAtNonFinite(&kit.CopyOnly{}),
		testutil.StopAtNonFinite(kit.Over(t, kit.CPU(t, 0), kit.Parallel(t, 2))),
		kit.Over(t, testutil.StopAtNonFinite(kit.CPU(t, 0)), testutil.StopAtNonFinite(kit.CPU(t, 1))),
	} {
		var line string
		err := kit.Try(t, d, func(s *ops.Scope) {
			x := parallel.Shard(s, [][]float32{{1, 2}, {3, 0}})
			masked := ops.Where(s, ops.Less(s, x, kit.Scalar(s, 3)), x, ops.Scalar(s, x, math.Inf(-1)))
			parallel.AllReduce(s, ops.Max(s, ops.Softmax(s, masked)), collective.Max)
			x, line = ops.Log(s, x), here()
			ops.Sub(s, x, x)
		})
		kit.Error(t, err, tensor.OutOfRange, "Log", line, ",1] of result 0", "is -Inf", "[3, 0]")
		err = kit.Try(t, d, func(s *ops.Scope) { ops.Scale(s, ops.Fill(s, tensor.Float64, math.Inf(1)), 0) })
		kit.Error(t, err, tensor.OutOfRange, "Mul", "is NaN")
		err = kit.Try(t, d, func(s *ops.Scope) { parallel.Shard(s, []float64{math.NaN()}) })
		kit.Error(t, err, tensor.OutOfRange, "element [0] of the data is NaN")
	}
}

func TestTheFirstOpThatDiffersBetweenTwoDevicesIsReported(t *testing.T) {
	body := func(s *ops.Scope) {
		x := parallel.Shard(s, kit.M)
		parallel.Sum(s, ops.Exp(s, ops.Tanh(s, ops.Add(s, x, ops.RandomUniform(s, x)))))
	}
	flipping := func(bit uint) device {
		return kit.Over(t, kit.CPU(t, 0), testutil.Inject(kit.CPU(t, 1), testutil.AtEvery("Tanh"), testutil.FlipBit(32+bit)))
	}
	kit.Run(t, testutil.Compare(flipping(0), kit.CPU(t, 2), 1e-6), body, ops.WithSeed(1, 1))
	err := kit.Try(t, testutil.Compare(flipping(12), kit.CPU(t, 2), 1e-6), body, ops.WithSeed(1, 1))
	kit.Error(t, err, tensor.Internal, "Tanh", "instruments_test.go", "result 0 on replica 1 differs from that of CPU:2: element [0,1] is 0.99")
	kit.Error(t, kit.Try(t, testutil.Compare(kit.CPU(t, 0), nil, 0), body, ops.WithSeed(1, 1)), tensor.InvalidArgument, "nil")
}

func TestARecordDiffShowsWhatIsMissingAndWhatIsExtra(t *testing.T) {
	log := logging.New(kit.Async(t, kit.CPU(t, 0)))
	kit.Run(t, log, func(s *ops.Scope) { ops.Neg(s, ops.Neg(s, ops.Abs(s, ops.Const(s, 1)))) })
	kit.Equal(t, testutil.DiffOps(log.Record(), "Upload", "Abs", "Neg", "Neg(int64[]) -> int64[]"), "")
	var changes []string
	for line := range strings.Lines(testutil.DiffOps(log.Record(), "Upload", "Neg", "Neg", "Exp")) {
		if line[0] == '+' || line[0] == '-' {
			changes = append(changes, strings.Join(strings.Fields(line), " "))
		}
	}
	kit.Equal(t, changes, []string{`+ "Abs(int64[]) -> int64[]",`, `- "Exp",`})
}

func TestAFunctionThatDependsOnTheReplicaCountIsCaught(t *testing.T) {
	check := func(f func(s *ops.Scope, losses, w ops.Handle) ops.Handle) error {
		return testutil.CheckReplicas(t.Context(), kit.Parallel(t, 2), func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return f(s, ops.CrossEntropy(s, ops.MatMul(s, in[0], in[1]), in[2]), in[1])
		}, testutil.Sharded{Data: [][]float32{{1, 2}, {0, -1}, {3, 1}}}, kit.M, testutil.Sharded{Data: []int{0, 1, 0}})
	}
	meanOfMeans := func(s *ops.Scope, x, _ ops.Handle) ops.Handle {
		return parallel.AllReduce(s, ops.Mean(s, x), collective.Mean)
	}
	kit.OK(t, check(func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return parallel.Mean(s, x) }))
	kit.OK(t, check(func(s *ops.Scope, x, _ ops.Handle) ops.Handle { return ops.Mul(s, x, ops.RandomUniform(s, x)) }))
	mentions(t, check(meanOfMeans), "the result on 2 replicas differs")
	mentions(t, check(func(s *ops.Scope, x, w ops.Handle) ops.Handle {
		wrong := parallel.Sum(s, parallel.Vary(s, w))
		return ops.Add(s, parallel.Mean(s, x), ops.Sub(s, wrong, ops.StopGradient(s, wrong)))
	}), "the gradient of input 1 on 2 replicas differs", "element [0,0]")
}
