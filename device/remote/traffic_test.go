package remote_test

import (
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// summing returns a traced step that sums a vector over the replicas.
func summing(t *testing.T, d device, replicas, length int) (step func()) {
	w := kit.Variable(t, d, "w", make([]float32, length))
	f := function.New("step", func(s scope, in []ops.Handle) []ops.Handle {
		for range 100 { // so that sending the graph again would show
			in[0] = ops.Tanh(s, in[0])
		}
		w.AssignSub(s, parallel.AllReduce(s, ops.Mul(s, w.Read(s), in[0]), collective.Sum))
		return in
	})
	return func() { kit.Run(t, d, func(s scope) { f.Call(s, parallel.Shard(s, make([]float32, replicas))) }) }
}

// bytesPerStep counts the first worker's session, and the letters that the other workers send it.
func bytesPerStep(t *testing.T, workers, replicas, length, steps int) (bytes int64) {
	onNetwork(t, func(t *testing.T, n *network) {
		var hosts []*host
		for i := range workers {
			hosts = append(hosts, n.start(fmt.Sprint("worker", i)))
		}
		step := summing(t, kit.Over(t, n.connect(hosts).Replicas(replicas)...), replicas, length)
		step()
		synctest.Wait()
		before := hosts[0].bytes.Load()
		for range steps {
			step()
		}
		synctest.Wait()
		bytes = (hosts[0].bytes.Load() - before) / int64(steps)
	})
	return bytes
}

func TestAStepsTrafficIsItsGradientsBetweenWorkersAndLittleElse(t *testing.T) {
	const length = 1 << 18
	for _, size := range []int{1, 2, 4, 8} {
		got, least := bytesPerStep(t, size, size, length, 3), int64(2*4*length*(size-1)/size)
		t.Logf("%d workers: %d bytes a step, of which %d are the sum", size, got, least)
		if got < least || got > least+least/100+1500 {
			t.Errorf("%d workers took %d bytes each", size, got)
		}
	}
}

func TestTrafficGrowsNoFasterThanTheReplicas(t *testing.T) {
	const steps = 30 // how many requests share a message varies with the scheduler
	few, many := bytesPerStep(t, 2, 20, 1, steps), bytesPerStep(t, 2, 200, 1, steps)
	t.Logf("%d bytes a step for 20 replicas, and %d for 200", few, many)
	if many > 12*few {
		t.Error("that is more than linear")
	}
}

// Each message, in memory too, is at least one allocation. This is not parallel, since it counts the whole process's.
func TestAStepsWorkGrowsNoFasterThanTheReplicas(t *testing.T) {
	addresses := append(listen(t, cpu.New(0)), listen(t, cpu.New(0))...)
	allocations := func(replicas int) uint64 {
		step := summing(t, kit.Over(t, connect(t, addresses).Replicas(replicas)...), replicas, 20_000)
		step()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		step()
		runtime.ReadMemStats(&after)
		return after.Mallocs - before.Mallocs
	}
	few, many := allocations(20), allocations(200)
	t.Logf("%d allocations a step for 20 replicas, and %d for 200", few, many)
	if many > 13*few {
		t.Error("that is more than linear")
	}
}

func TestManyReplicasMeetOnWorkersOfAnyReleaseAndInTheClient(t *testing.T) {
	for _, release := range []remote.Option{nil, remote.AsFirstRelease()} {
		onNetwork(t, func(t *testing.T, n *network) {
			a := n.start("a")
			cluster := n.connect([]*host{a, n.start("b", release), a}, remote.WithLogger(unlogged))
			d := kit.Over(t, append(cluster.Replicas(30), kit.CPU(t, 0), kit.CPU(t, 1))...)
			kit.OK(t, sumOfIndices(t, d, 32))
			kit.Run(t, d, func(s scope) { kit.Is(t, parallel.AllGather(s, parallel.Shard(s, ones(40))), ones(40)) })
		})
	}
}
