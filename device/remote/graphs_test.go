package remote_test

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

const constantBytes = 512 << 10

// weighted returns a function whose graphs hold a large constant. It sums its argument's elements, each times the weight.
func weighted(weight float32) *function.Function {
	table := slices.Repeat([]float32{weight}, constantBytes/4)
	return function.New("weighted", func(s scope, in []ops.Handle) []ops.Handle {
		return []ops.Handle{ops.Max(s, ops.Mul(s, ops.Sum(s, in[0]), ops.Const(s, table)))}
	})
}

func ones(length int) []float32 { return slices.Repeat([]float32{1}, length) }

func callWeighted(t *testing.T, d device, f *function.Function, length int, want float32) error {
	got, err := ops.Eval(t.Context(), d, func(s scope) ops.Handle { return f.Call(s, ops.Const(s, ones(length)))[0] })
	if err == nil && !got.Equal(kit.Must(tensor.From(want))) {
		t.Errorf("got %v, want %v", got, want)
	}
	return err
}

func TestOldGraphsGiveWayToNewOnesAndToAnyClientsTensors(t *testing.T) {
	t.Parallel()
	addresses := listen(t, cpu.New(0), remote.WithMemoryLimit(16*constantBytes))
	d, other := task(connect(t, addresses), 0), task(connect(t, addresses), 0)
	var functions []*function.Function
	for i := range 30 {
		functions = append(functions, weighted(float32(i)))
	}
	for _, uploader := range []device{d, other} {
		for i, f := range functions {
			kit.OK(t, callWeighted(t, d, f, 2, float32(2*i)))
		}
		kit.Run(t, uploader, func(s scope) { ops.Const(s, make([]byte, 12*constantBytes)) })
	}
}

func TestTheGraphsOfManyShapesHoldTheirConstantOnce(t *testing.T) {
	for _, release := range []remote.Option{nil, remote.AsFirstRelease()} {
		onNetwork(t, func(t *testing.T, n *network) {
			a, f := n.start("a"), weighted(3)
			cluster := n.connect([]*host{a}, release)
			for length := range 20 {
				kit.OK(t, callWeighted(t, task(cluster, 0), f, length, float32(3*length)))
			}
			synctest.Wait()
			if held := a.worker.MemoryInUse(); held < constantBytes || held >= 2*constantBytes {
				t.Errorf("the worker holds %d bytes", held)
			}
			kit.OK(t, cluster.Close())
			synctest.Wait()
			kit.Equal(t, a.worker.MemoryInUse(), 0)
		})
	}
}

func TestADroppedGraphIsSentAgainInTheMiddleOfAParallelStep(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		limit := remote.WithMemoryLimit(20 * constantBytes)
		d := kit.Over(t, n.connect([]*host{n.start("a", limit), n.start("b")}).Replicas(4)...)
		var functions []*function.Function
		for i := range 20 {
			functions = append(functions, weighted(float32(i)))
		}
		for range 2 {
			for i := 1; i < len(functions); i++ {
				kit.Run(t, d, func(s scope) {
					first := functions[i].Call(s, parallel.Shard(s, ones(3)))[0]
					kit.Is(t, parallel.Sum(s, functions[i-1].Call(s, first)[0]), float32(3*i*(i-1)))
				})
			}
		}
	})
}

func TestAGraphThatFoundNoRoomRunsOnceThereIs(t *testing.T) {
	t.Parallel()
	d, f := task(connect(t, listen(t, cpu.New(0), remote.WithMemoryLimit(8*constantBytes))), 0), weighted(2)
	filler := keep(t, d, make([]byte, 5*constantBytes+constantBytes/2))
	kit.Error(t, callWeighted(t, d, f, 3, 6), tensor.ResourceExhausted, "limit")
	filler.Release()
	kit.OK(t, callWeighted(t, d, f, 3, 6))
}
