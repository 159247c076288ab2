package function_test

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestAFusedLossIsComputedOnceUnlessItsGradientNeedsIt(t *testing.T) {
	for name, c := range map[string]struct {
		reduce   func(s scope, losses, labels ops.Handle) ops.Handle
		forwards int
	}{
		"summed":   {func(s scope, losses, _ ops.Handle) ops.Handle { return parallel.Sum(s, losses) }, 0},
		"averaged": {func(s scope, losses, _ ops.Handle) ops.Handle { return parallel.Mean(s, losses) }, 0},
		"weighted": {func(s scope, losses, labels ops.Handle) ops.Handle { return nn.Weigh(s, losses, labels).Mean(s) }, 0},
		"squared":  {func(s scope, losses, _ ops.Handle) ops.Handle { return parallel.Sum(s, ops.Mul(s, losses, losses)) }, 1},
	} {
		body := func(s scope, args []ops.Handle) []ops.Handle {
			tape := autodiff.Record(s)
			x, labels, weight := args[0], args[1], args[2]
			losses := ops.LinearCrossEntropy(s, x, weight, labels)
			target := c.reduce(s, losses, labels)
			gradients := autodiff.Gradients(tape, target, x, weight)
			return []ops.Handle{target, parallel.AllGather(s, losses), parallel.AllGather(s, gradients[0]), gradients[1]}
		}
		for _, replicas := range []int{1, 2, 4} {
			kit.Run(t, kit.Parallel(t, replicas), func(s scope) {
				x := kit.Must(constant(s, 3, 2, 4).Read(t.Context()))
				args := []ops.Handle{parallel.Shard(s, x), parallel.Shard(s, [][]int32{{0, 4}, {1, 1}, {3, 0}}), constant(s, 5, 4)}
				f, forwards := function.New(name, body), 0
				for _, n := range kit.Must(f.Graph(s, args...)).Nodes() {
					if n.Op.Name == "LinearCrossEntropy" {
						forwards++
					}
				}
				if forwards != c.forwards {
					t.Errorf("the %s loss on %d replicas has %d forward passes, want %d", name, replicas, forwards, c.forwards)
				}
				read := func(handles []ops.Handle) (values []*tensor.Tensor) {
					for _, h := range handles {
						values = append(values, kit.Must(h.Read(t.Context())))
					}
					return values
				}
				traced := read(f.Call(s, args...))
				kit.Equal(t, traced, read(body(s, args)), testutil.Tensors())
			})
		}
	}
}

func TestAFusedLossIsComputedOnceUnderAMeanOnOneDevice(t *testing.T) {
	f := function.New("mean", func(s scope, args []ops.Handle) []ops.Handle {
		tape := autodiff.Record(s)
		loss := ops.Mean(s, ops.LinearCrossEntropy(s, args[0], args[1], args[2]))
		return []ops.Handle{loss, tape.Gradient(loss, args[1])}
	})
	kit.Run(t, kit.CPU(t, 0), func(s scope) {
		graph := kit.Must(f.Graph(s, constant(s, 2, 4), constant(s, 5, 4), ops.Const(s, []int32{0, 4})))
		if slices.ContainsFunc(graph.Nodes(), func(n customdevice.Node) bool { return n.Op.Name == "LinearCrossEntropy" }) {
			t.Errorf("the graph has a forward pass of its own:\n%v", graph)
		}
	})
}
