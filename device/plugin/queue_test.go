package plugin_test

import (
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// Changes to the gauged plug-in.
const (
	onOneThread = "gauge.flags = LOCKSTEP_ONE_THREAD"
	noQueues    = "gauge.open_queue = NULL, gauge.wait = NULL, gauge.close_queue = NULL, gauge.execute = NULL, gauge.run = run_now"
)

func registerGauge() {
	for _, name := range []string{"Gauge", "Hold"} {
		kit.Must(0, customdevice.Register(customdevice.OpDef{
			Name:  name,
			Shape: func(customdevice.Attrs, []customdevice.Type) ([]customdevice.Type, error) { return nil, nil },
		}))
	}
}

func gauged(t *testing.T, change string) string {
	return kit.SharedLibrary(t, "testdata/gauge.c", "-I.", "-pthread", "-DCHANGE="+change)
}

func gauge(t *testing.T, d customdevice.Device) error {
	return kit.Try(t, d, func(s *ops.Scope) { ops.ApplyN(s, 0, "Gauge", nil) })
}

// nextLine returns the place of the line after its call.
func nextLine() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", filepath.Base(file), line+1)
}

func TestAFailureInAQueueComesLaterAndNamesItsOpAndLine(t *testing.T) {
	var line string
	body := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		x := ops.Neg(s, ops.Reshape(s, in[0], -1))
		ops.Assert(s, in[1], "the first holds")
		line = nextLine()
		ops.Assert(s, in[2], "the second holds")
		ops.Assert(s, in[2], "the third holds")
		return []ops.Handle{ops.Neg(s, x)}
	}
	traced := function.New("asserting", body)
	for _, change := range []string{"", onOneThread} {
		d := open(t, gauged(t, change))[0]
		for _, run := range []function.Body{body, func(s *ops.Scope, in []ops.Handle) []ops.Handle { return traced.Call(s, in...) }} {
			for _, reads := range []bool{false, true} {
				err := kit.Try(t, logging.New(d), func(s *ops.Scope) {
					ops.ApplyN(s, 0, "Hold", nil)
					y := run(s, []ops.Handle{ops.Const(s, kit.M), ops.Const(s, true), ops.Const(s, false)})[0]
					kit.OK(t, s.Err())
					if reads {
						_, err := y.Read(s.Context())
						kit.Error(t, err, tensor.InvalidArgument, line)
					}
				})
				kit.Error(t, err, tensor.InvalidArgument, "Assert on QUEUED:0 at ", line, "an assertion failed")
				kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
			}
		}
		kit.Error(t, gauge(t, d), tensor.Unavailable, "runs=2", "queues=1.")
	}
	err := kit.Try(t, open(t, gauged(t, noQueues))[0], func(s *ops.Scope) {
		traced.Call(s, ops.Const(s, kit.M), ops.Const(s, true), ops.Const(s, false))
	})
	kit.Error(t, err, tensor.InvalidArgument, "Assert on QUEUED:0 at ", line)
}

func TestAFailureInOneReplicasQueueEndsTheOthersCollective(t *testing.T) {
	err := kit.Try(t, kit.Over(t, open(t, gauged(t, ""))...), func(s *ops.Scope) {
		ops.Assert(s, parallel.Shard(s, []bool{true, false}), "all hold")
		parallel.AllGather(s, parallel.Shard(s, kit.M))
	})
	kit.Error(t, err, tensor.InvalidArgument, "Assert on QUEUED:1 (replica 1 of 2)", "queue_test.go")
}

func TestABarrierWaitsForTheQueue(t *testing.T) {
	var entered [2]atomic.Bool
	note := collective.WithHook(func(rank int, _ string, proceed func() error) error { entered[rank].Store(true); return proceed() })
	d := kit.Must(parallel.New(open(t, gauged(t, "")), parallel.WithCollectives(note)))
	defer d.Close()
	kit.Refused(t, d, func(s *ops.Scope) {
		ops.Assert(s, parallel.Shard(s, []bool{true, false}), "all hold")
		parallel.Barrier(s)
	}, "Assert")
	kit.Equal(t, entered[1].Load(), false)
}

func TestAPlugInIsOfferedThePiecesOfATrainingStep(t *testing.T) {
	fit := func(d customdevice.Device) *tensor.Tensor {
		w := kit.Variable(t, d, "w", kit.M)
		kit.Must(train.Fit(t.Context(), train.Job{
			Data:      kit.Must(dataset.NewTable([]any{[][]float32{{1, 0}, {0.5, 2}, {-1, 3}, {2, 2}, {0, 1}}}, 4)),
			Optimizer: kit.Must(train.NewSGD(t.Context(), []*variable.Variable{w})), Schedule: train.Constant(0.01), Steps: 4, MicroBatch: 3,
			Loss: func(s *ops.Scope, batch []ops.Handle) ops.Handle {
				y := ops.MatMul(s, batch[0], w.Read(s))
				return ops.Sum(s, ops.Mul(s, y, y), 1)
			},
		}))
		return kit.Must(ops.Eval(t.Context(), d, w.Read))
	}
	devices := open(t, gauged(t, ""))
	kit.Equal(t, fit(kit.Over(t, devices...)), fit(kit.Over(t, cpu.Devices(2)...)))
	if err := gauge(t, devices[0]); strings.Contains(err.Error(), "compiled=0") {
		t.Error(err)
	}
}

func TestALaneKeepsItsFailureToItself(t *testing.T) {
	d := open(t, gauged(t, ""))[0]
	queueing, _ := customdevice.Find[customdevice.Queueing](d)
	kit.Equal(t, queueing.Queues(), true)
	err := kit.Try(t, d, func(s *ops.Scope) {
		ops.Assert(s, ops.Const(s, false), "it holds")
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
	})
	kit.Error(t, err, tensor.InvalidArgument, "Assert")
	kit.Error(t, gauge(t, d), tensor.Unavailable, "queues=2.")
}

func TestCloseWaitsForQueuesAndFreesPrograms(t *testing.T) {
	devices, f := open(t, gauged(t, "")), function.New("squares", squares)
	err := kit.Try(t, devices[0], func(s *ops.Scope) {
		f.Call(s, parallel.Shard(s, []float32{1, 2}))
		ops.ApplyN(s, 0, "Hold", nil)
		ops.Assert(s, ops.Const(s, true), "it holds")
		kit.OK(t, devices[0].Close())
	})
	kit.Error(t, err, tensor.FailedPrecondition, "closed")
	kit.Error(t, gauge(t, devices[1]), tensor.Unavailable, "compiled=2 programs=0", "queues=1.")
	runtime.KeepAlive(f)
}

// squares has a collective between two pieces, with views, a constant, and results that repeat or are not computed.
func squares(s *ops.Scope, in []ops.Handle) []ops.Handle {
	x := ops.ExpandDims(s, in[0], 1)
	whole := parallel.AllGather(s, ops.Mul(s, x, x))
	offsets := ops.Const(s, []float32{10, 20})
	y := ops.Add(s, ops.Reshape(s, whole, 2), offsets)
	return []ops.Handle{y, ops.Reshape(s, y, 1, 2), y, offsets, ops.Reshape(s, whole, 1, 2)}
}

func callSquares(t *testing.T, d customdevice.Device, f *function.Function) {
	kit.Run(t, d, func(s *ops.Scope) {
		results := f.Call(s, parallel.Shard(s, []float32{2, 3}))
		for i, want := range []any{[]float32{14, 29}, [][]float32{{14, 29}}, []float32{14, 29}, []float32{10, 20}, [][]float32{{4, 9}}} {
			kit.Is(t, results[i], want)
		}
	})
}

func TestAPlugInCompilesEachPieceOnceAndFreesItWhenItIsDropped(t *testing.T) {
	for _, change := range []string{"", onOneThread} {
		path := gauged(t, change)
		devices := append(open(t, path), logging.New(open(t, path)[0])) // the last replica has no rows
		d, f := kit.Over(t, devices...), function.New("squares", squares)
		for range 4 {
			callSquares(t, d, f)
			runtime.GC()
		}
		kit.Error(t, gauge(t, devices[0]), tensor.Unavailable, "compiled=6 programs=6 runs=24 executed=0")
		runtime.KeepAlive(f)
		f = function.New("squares", squares)
		callSquares(t, d, f) // so that neither a queue nor a log remembers the first
		kit.Eventually(t, "the first function's programs were freed", func() bool {
			runtime.GC()
			callSquares(t, d, f)
			return strings.Contains(gauge(t, devices[0]).Error(), "compiled=12 programs=6")
		})
	}
}

func TestAPlugInNeedsNoQueuesToTakeGraphs(t *testing.T) {
	strict := kit.Must(customdevice.NewFallback(open(t, gauged(t, noQueues))[0], customdevice.WithoutHost()))
	callSquares(t, strict, function.New("squares", squares))
}

func TestADeclinedGraphIsOfferedOnceAndComesOpByOp(t *testing.T) {
	d := open(t, gauged(t, ""))[0]
	f := function.New("mixed", func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{ops.Neg(s, ops.Sqrt(s, in[0]))} })
	for range 3 {
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, f.Call(s, kit.Scalar(s, 4))[0], float32(-2)) })
	}
	kit.Error(t, gauge(t, d), tensor.Unavailable, "compiled=1 programs=0 runs=0 executed=3")
}

func TestFunctionsPastTheSizeAreNeverCalled(t *testing.T) {
	d := open(t, gauged(t, "gauge.size = offsetof(lockstep_plugin, compile)"))[0]
	queueing, _ := customdevice.Find[customdevice.Queueing](d)
	kit.Equal(t, queueing.Queues(), false)
	f := function.New("root", func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{ops.Sqrt(s, in[0])} })
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, f.Call(s, kit.Scalar(s, 4))[0], float32(2)) })
	kit.Error(t, gauge(t, d), tensor.Unavailable, "compiled=0", "queues=0.")
}
