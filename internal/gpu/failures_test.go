package gpu_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/gpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// nextLine is how an error names the line after the caller's.
func nextLine() string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprint("failures_test.go:", line+1)
}

func TestBadDataNamesItsOpAndLineThoughLaterOpsAreQueued(t *testing.T) {
	d, _ := spied(t)
	var line string
	lookUp := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		fine := ops.Gather(s, in[0], 0, ops.Const(s, []int32{2, 1, 0}))
		line = nextLine()
		rows := ops.Gather(s, fine, 0, in[1])
		return []ops.Handle{ops.Sum(s, ops.Gather(s, ops.Exp(s, rows), 0, in[1]))}
	}
	for _, body := range []function.Body{lookUp, asGraph(lookUp)} {
		err := kit.Try(t, d, func(s *ops.Scope) { body(s, []ops.Handle{zeros(s, 3, 2), ops.Const(s, []int32{1, 7})}) })
		kit.Error(t, err, tensor.InvalidArgument, "Gather on GPU:0", line, "7")
		checkUsable(t, d)

		err = kit.Try(t, kit.Over(t, d, d, kit.CPU(t, 0)), func(s *ops.Scope) {
			indices := parallel.Pack(s, []int32{0, 1}, []int32{1, 7}, []int32{0, 0})
			parallel.Sum(s, body(s, []ops.Handle{zeros(s, 3, 2), indices})[0])
		})
		kit.Error(t, err, tensor.InvalidArgument, "Gather on GPU:0", "replica 1", line)
		checkUsable(t, d)
	}
}

func TestBadDataIsTheCauseOfWhatFollowsFromItOnOtherReplicas(t *testing.T) {
	divide := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		zero := parallel.Sum(s, ops.Gather(s, ops.Const(s, []int64{0, 5}), 0, in[0]))
		return []ops.Handle{ops.Div(s, ops.Const(s, int64(6)), zero)}
	}
	first, second := device(t), device(t)
	for _, devices := range [][]customdevice.Device{{first, first, first}, {first, first, second}, {kit.CPU(t, 0), second, first}} {
		d := kit.Over(t, devices...)
		for _, body := range slices.Repeat([]function.Body{divide, asGraph(divide)}, 20) {
			err := kit.Try(t, d, func(s *ops.Scope) { body(s, []ops.Handle{parallel.Shard(s, []int64{0, 0, 9})}) })
			kit.Error(t, err, tensor.InvalidArgument, "Gather on", "replica 2", "index 9")
		}
	}
	checkUsable(t, first.(*gpu.Device))
}

func TestAStepThatNeverReadsFindsBadDataBeforeItsEnd(t *testing.T) {
	d, spy := spied(t)
	const lookUps = 20000
	err := kit.Try(t, d, func(s *ops.Scope) {
		x, good := zeros(s, 2), ops.Const(s, []int32{1})
		for i := range lookUps {
			ops.Gather(s, x, 0, good).Release()
			if i == lookUps/4 {
				ops.Gather(s, x, 0, ops.Const(s, []int32{3}))
			}
		}
	})
	kit.Error(t, err, tensor.InvalidArgument, "index 3")
	if launches := spy.launches.Load(); launches > lookUps {
		t.Errorf("it went on for %d launches", launches)
	}
}

func TestAFaultOfTheDriverNamesItsOpAndLine(t *testing.T) {
	d, spy := spied(t)
	fault := errors.New("the GPU has been reset")
	var line string
	multiply := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		line = nextLine()
		return []ops.Handle{ops.MatMul(s, in[0], in[0])}
	}
	for _, body := range []function.Body{multiply, asGraph(multiply)} {
		for _, when := range []*atomic.Pointer[error]{&spy.launchErr, &spy.queueErr} {
			err := kit.Try(t, d, func(s *ops.Scope) {
				x := zeros(s, 2, 2)
				when.Store(&fault)
				body(s, []ops.Handle{x})
			})
			kit.Error(t, err, fault, "MatMul on GPU:0", line)
			checkUsable(t, d)
		}
	}
}
