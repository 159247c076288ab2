package gpu_test

import (
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/gpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// outerSum needs 4n² bytes.
func outerSum(s *ops.Scope, in []ops.Handle) []ops.Handle {
	outer := ops.MatMul(s, ops.ExpandDims(s, in[0], 1), ops.ExpandDims(s, in[0], 0))
	return []ops.Handle{ops.Sum(s, outer)}
}

func checkUsable(t *testing.T, d *gpu.Device) {
	t.Helper()
	kit.Run(t, d, func(s *ops.Scope) {
		kit.Is(t, outerSum(s, []ops.Handle{ops.Const(s, []float32{1, 2})})[0], float32(9))
	})
	kit.Equal(t, d.InUse(), 0)
}

func TestRunningOutOfMemoryLeavesTheDeviceUsable(t *testing.T) {
	d := opened(t)(openLimited(1 << 20)).(*gpu.Device)
	for _, body := range []function.Body{outerSum, asGraph(outerSum)} {
		err := kit.Try(t, d, func(s *ops.Scope) { body(s, []ops.Handle{zeros(s, 1000)}) })
		kit.Error(t, err, tensor.ResourceExhausted, "limit of 1048576", "smaller batches", "_test.go:")
		checkUsable(t, d)
	}
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { zeros(s, 1<<20) }), tensor.ResourceExhausted)
	checkUsable(t, d)
}

func TestADriverThatRunsOutOfMemoryLeavesTheDeviceUsable(t *testing.T) {
	d, spy := spied(t)
	spy.allocationErr.Store(new(tensor.Errorf(tensor.ResourceExhausted, "another process has it")))
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { zeros(s, 10) }), tensor.ResourceExhausted, "another process")
	spy.allocationErr.Store(nil)
	checkUsable(t, d)
}

func TestIdleMemoryGivesWayToOtherSizes(t *testing.T) {
	d := opened(t)(openLimited(1 << 20))
	for _, elements := range []int{100_000, 240_000, 60_000, 200_000} {
		kit.Run(t, d, func(s *ops.Scope) { zeros(s, elements) })
	}
}

func TestAnEmptyConstantKeepsNothingForEachCall(t *testing.T) {
	d, calls := device(t), 5000
	join := asGraph(func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return []ops.Handle{ops.Concat(s, 0, in[0], zeros(s, 0))}
	})
	objectsAfterCalls := func() int {
		for range calls {
			kit.Run(t, d, func(s *ops.Scope) { join(s, []ops.Handle{zeros(s, 0)}) })
		}
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapObjects)
	}
	if before, after := objectsAfterCalls(), objectsAfterCalls(); after-before > calls/2 {
		t.Errorf("%d calls have kept %d objects", calls, after-before)
	}
	runtime.KeepAlive(join)
}

func TestTheConstantsOfAGraphAreUploadedOnceAndGoWithIt(t *testing.T) {
	d, spy := spied(t)
	const length = 1 << 18
	allocations := func(f *function.Function) int {
		return counted(&spy.allocations, func() {
			kit.Run(t, d, func(s *ops.Scope) { f.Call(s, kit.Scalar(s, 1)) })
		})
	}
	withConstant := func() *function.Function {
		return function.New("shift", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return []ops.Handle{ops.Sum(s, ops.Add(s, zeros(s, length), in[0]))}
		})
	}
	kept := withConstant()
	allocations(kept)
	kit.Equal(t, allocations(kept), 0)
	tries := 0
	kit.Eventually(t, "a graph takes the memory of one that has gone", func() bool {
		if tries++; tries > 100 {
			t.Fatal("100 graphs have each taken new memory")
		}
		runtime.GC()
		return allocations(withConstant()) == 0
	})
	runtime.KeepAlive(kept)
}
