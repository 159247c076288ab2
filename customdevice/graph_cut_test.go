package customdevice_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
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

// A witness notes what a device is asked to execute.
type witness struct {
	mu     sync.Mutex
	ops    []string
	graphs []*customdevice.Graph
}

func (w *witness) of(d customdevice.Device) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, c call, next next) (buffers, error) {
		w.mu.Lock()
		if c.Op.Graph() != nil {
			w.graphs = append(w.graphs, c.Op.Graph())
		} else if c.Method == customdevice.MethodExecute {
			w.ops = append(w.ops, c.Op.Name)
		}
		w.mu.Unlock()
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
}

func outline(g *customdevice.Graph) string {
	var names []string
	for _, n := range g.Nodes() {
		names = append(names, n.Op.Name)
	}
	return fmt.Sprint(g.Inputs(), " ", strings.Join(names, " "))
}

func centred(s *ops.Scope, in []ops.Handle) []ops.Handle {
	y := ops.Neg(s, ops.Abs(s, in[0]))
	least := parallel.AllReduce(s, parallel.Vary(s, parallel.Sum(s, y)), collective.Min)
	return []ops.Handle{parallel.AllGather(s, ops.Sub(s, y, least)), in[0]}
}

func TestADeviceOnOneThreadGetsTheSamePiecesInItsOwnShapes(t *testing.T) {
	witnesses := make([]witness, 3)
	leaf := func(i int) customdevice.Device { return onOneThread(t, witnesses[i].of(kit.CPU(t, i))) }
	d, f := kit.Over(t, leaf(0), kit.Over(t, leaf(1), logging.New(leaf(2)))), function.New("centred", centred)
	for range 2 {
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, f.Call(s, parallel.Shard(s, []float32{1, -2}))[0], []float32{2, 1}) })
	}
	for i, rows := range []int{1, 1, 0} {
		graphs := witnesses[i].graphs
		var got []string
		for _, g := range graphs[:len(graphs)/2] {
			got = append(got, outline(g))
		}
		kit.Equal(t, got, []string{fmt.Sprintf("[float32[%d]] Abs Neg Sum", rows), "[float32[]] Vary", fmt.Sprintf("[float32[%d] float32[]] Sub", rows)})
		kit.Equal(t, slices.Equal(graphs[:3], graphs[3:]), true)
		kit.Equal(t, witnesses[i].ops, []string{"Alias", "Alias"})
	}
}

func TestFitRunsInPiecesToTheSameBits(t *testing.T) {
	fit := func(d customdevice.Device, microBatch int) *tensor.Tensor {
		w := kit.Must(variable.New(t.Context(), d, "w", kit.M))
		defer w.Destroy(t.Context())
		rows := [][]float32{{1, 0}, {0.5, 2}, {-1, 3}, {2, 2}, {0, 1}, {4, -1}, {1, 1}}
		optimizer := kit.Must(train.NewAdam(t.Context(), []*variable.Variable{w}))
		kit.Must(train.Fit(t.Context(), train.Job{
			Data: kit.Must(dataset.NewTable([]any{rows}, 5)), Optimizer: optimizer, Schedule: train.Constant(0.1), Steps: 6, MicroBatch: microBatch,
			Loss: func(s *ops.Scope, batch []ops.Handle) ops.Handle {
				y := ops.MatMul(s, batch[0], w.Read(s))
				return ops.Sum(s, ops.Mul(s, y, y), 1)
			},
		}))
		return kit.Must(ops.Eval(t.Context(), d, w.Read))
	}
	for _, replicas := range []int{1, 3} {
		for _, microBatch := range []int{0, 2} {
			var w witness
			var threaded []customdevice.Device
			for _, d := range cpu.Devices(replicas) {
				threaded = append(threaded, onOneThread(t, w.of(d)))
			}
			kit.Equal(t, fit(kit.Over(t, threaded...), microBatch), fit(kit.Over(t, cpu.Devices(replicas)...), microBatch))
			if len(w.graphs) == 0 || slices.Contains(w.ops, "MatMul") || slices.Contains(w.ops, "Mul") {
				t.Errorf("%d replicas with micro-batches of %d got %d graphs, and the ops %v", replicas, microBatch, len(w.graphs), w.ops)
			}
		}
	}
}

func TestAValueIsFreedAfterItsLastPiece(t *testing.T) {
	const elements, bytes = 1 << 14, 4 << 14
	leaf := kit.CPU(t, 0)
	var held []int64
	d := customdevice.Intercept(leaf, func(ctx context.Context, c call, next next) (buffers, error) {
		if c.Op.Graph().HasCollective() {
			return nil, customdevice.ErrDeclined
		}
		if c.Op.Name == "Barrier" {
			held = append(held, leaf.Memory().InUse/bytes)
		}
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
	op := func(name string, operands ...customdevice.Value) customdevice.Node {
		return customdevice.Node{Op: customdevice.Op{Name: name}, Operands: operands}
	}
	nodes := []customdevice.Node{op("Neg", 0), op("Exp", 1), op("Abs", 2), op("Barrier"), op("Neg", 3), op("Barrier"), op("Add", 1, 4), op("Barrier")}
	g := kit.Must(customdevice.NewGraph("chain", 1, []customdevice.Type{customdevice.NewType(tensor.Float32, tensor.Shape{elements})}, nodes, []customdevice.Value{5}))
	kit.Run(t, d, func(s *ops.Scope) {
		y := ops.Apply(s, customdevice.OpCall, customdevice.Attrs{"graph": g}, ops.Fill(s, tensor.Float32, 0, elements))
		kit.Is(t, ops.Sum(s, y), float32(-elements))
	})
	kit.Equal(t, held, []int64{3, 3, 2})
}

func TestAFailureInAPieceNamesItsOpAndLine(t *testing.T) {
	f := function.New("checked", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		total := parallel.Sum(s, in[0])
		ops.Assert(s, ops.Less(s, in[0], ops.Neg(s, total)), "small")
		return []ops.Handle{total}
	})
	call := func(s *ops.Scope) { f.Call(s, parallel.Shard(s, []float32{1})) }
	want := kit.Try(t, kit.Over(t, kit.CPU(t, 0), kit.CPU(t, 1)), call)
	kit.Error(t, want, tensor.InvalidArgument, "Assert on CPU:0 (replica 0 of 2) at ", "graph_cut_test.go")
	kit.Error(t, kit.Try(t, kit.Over(t, onOneThread(t, kit.CPU(t, 0)), onOneThread(t, kit.CPU(t, 1))), call), tensor.InvalidArgument, want.Error())
}

func TestAFailureOfAnyCallOfACutGraphLeaksNothing(t *testing.T) {
	f := function.New("centred", centred)
	for failing := 1; ; failing++ {
		calls := 0
		faulty := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c call, next next) (buffers, error) {
			if c.Method == customdevice.MethodFree {
				return next(ctx, c)
			}
			calls++
			if calls == failing {
				return nil, io.EOF
			}
			return next(ctx, c)
		}, customdevice.WithWholeCalls())
		err := kit.Try(t, kit.Over(t, onOneThread(t, faulty), kit.CPU(t, 1)), func(s *ops.Scope) { f.Call(s, parallel.Shard(s, []float32{1})) })
		if calls < failing {
			kit.OK(t, err)
			return
		}
		kit.Error(t, err, io.EOF)
	}
}

func TestALogAboveTheCutHasEveryNodeOnce(t *testing.T) {
	untimed := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c call, next next) (buffers, error) {
		c.Site.Timer = nil
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
	for _, d := range []customdevice.Device{kit.CPU(t, 0), untimed, &kit.CopyOnly{}} {
		log := logging.New(kit.Must(customdevice.NewFallback(onOneThread(t, d))))
		kit.Run(t, log, func(s *ops.Scope) { function.New("centred", centred).Call(s, parallel.Shard(s, []float32{1, -2})) })
		got := slices.DeleteFunc(names(log), func(name string) bool { return name == "Upload" || name == "Shard" })
		kit.Equal(t, slices.Sorted(slices.Values(got)), []string{"Abs", "AllGather", "AllReduce", "AllReduce", "Neg", "Sub", "Sum", "Vary", "Vary"})
	}
}
