package function_test

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A caller calls a function on vectors, and notes the graphs that reach the device.
type caller struct {
	t      *testing.T
	f      *function.Function
	device customdevice.Device
	graphs map[*customdevice.Graph]bool
	traced int // calls
}

func newCaller(t *testing.T, body function.Body, options ...function.Option) *caller {
	c := &caller{t: t, f: function.New("f", body, options...), graphs: map[*customdevice.Graph]bool{}}
	c.device = customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if g := call.Op.Graph(); g != nil {
			c.graphs[g] = true
			c.traced++
		}
		return next(ctx, call)
	}, customdevice.WithWholeCalls())
	return c
}

func (c *caller) try(length int) error {
	return kit.Try(c.t, c.device, func(s scope) { c.f.Call(s, ops.Fill(s, tensor.Float32, 1, length)) })
}

// cycle calls with each length from start up to stop in turn.
func (c *caller) cycle(start, stop, rounds int) {
	for i := range rounds * (stop - start) {
		kit.OK(c.t, c.try(start+i%(stop-start)))
	}
}

func negated(s scope, in handles) handles { return handles{ops.Neg(s, in[0])} }

func TestMoreShapesThanTheCacheHoldsStopTheTracing(t *testing.T) {
	for _, options := range [][]function.Option{nil, {function.WithRechecks()}} {
		c := newCaller(t, negated, options...)
		c.cycle(0, 100, 20)
		made := len(c.graphs)
		c.traced = 0
		c.cycle(0, 100, 20)
		if made > 50 || len(c.graphs) != made || c.traced != 32*20 {
			t.Errorf("20 rounds made %d traces; 20 more made %d, and %d traced calls", made, len(c.graphs)-made, c.traced)
		}

		c.cycle(100, 110, 17) // other shapes take over
		c.traced = 0
		c.cycle(100, 110, 1)
		kit.Equal(t, c.traced, 10)
	}
}

func TestShapesThatFitTheCacheAreAllTraced(t *testing.T) {
	c := newCaller(t, negated, function.WithRechecks())
	c.cycle(0, 32, 1)
	c.traced = 0
	c.cycle(0, 32, 3)
	kit.Equal(t, []int{len(c.graphs), c.traced}, []int{32, 3 * 32})
}

func TestManyShapesAreNotTracedOnlyToBeRecheckedAtEachCall(t *testing.T) {
	c := newCaller(t, negated, function.WithRechecks())
	for range 20 {
		c.f.Recheck()
		c.cycle(0, 100, 1)
	}
	kit.Equal(t, len(c.graphs), 4)
}

func TestAGraphIsGivenEvenIfTheCacheHasNoRoom(t *testing.T) {
	c := newCaller(t, negated, function.WithCacheSize(1))
	c.cycle(0, 9, 1)
	kit.Run(t, c.device, func(s scope) {
		kit.Equal(t, kit.Must(c.f.Graph(s, ops.Const(s, 1))).Nodes()[0].Op.Name, "Neg")
	})
}

func TestTracesShareEqualConstantsAndSeeNoLaterWrite(t *testing.T) {
	values := make([]float32, 1<<18)
	table := kit.Must(tensor.Wrap(values))
	c := newCaller(t, func(s scope, in handles) handles {
		return handles{ops.Gather(s, ops.Const(s, table), 0, ops.Cast(s, in[0], tensor.Int64))}
	})
	c.cycle(1, 6, 1)
	values[1] = 7
	c.cycle(6, 9, 1)
	copies := map[*tensor.Tensor]bool{}
	for g := range c.graphs {
		copies[g.Nodes()[0].Op.Attrs.Tensor("value")] = true
	}
	kit.Equal(t, len(copies), 2)
	kit.Run(t, c.device, func(s scope) {
		kit.Is(t, c.f.Call(s, ops.Fill(s, tensor.Float32, 1, 1))[0], []float32{0})
		kit.Is(t, c.f.Call(s, ops.Fill(s, tensor.Float32, 1, 6))[0], slices.Repeat([]float32{7}, 6))
	})
}

func TestTracesWithLargeConstantsOfTheirOwnGiveWay(t *testing.T) {
	const size = 16 << 20
	f := function.New("f", func(s scope, in handles) handles {
		return handles{ops.Const(s, kit.Must(tensor.Zeros(tensor.Uint8, size+in[0].Len())))}
	})
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	for length := range 12 {
		kit.Run(t, cpu.New(0), func(s scope) { kit.Must(f.Graph(s, ops.Fill(s, tensor.Float32, 1, length))) })
	}
	runtime.GC()
	runtime.ReadMemStats(&after)
	if held := int64(after.HeapAlloc) - int64(before.HeapAlloc); held > 6*size {
		t.Errorf("the function holds %d constants", held/size)
	}
	runtime.KeepAlive(f)
}

func TestOneTraceDrawsForEveryPartOfItsSize(t *testing.T) {
	var traces atomic.Int64
	draw := func(s scope, in handles) handles {
		shared := ops.RandomUniform(s, kit.Scalar(s, 0))
		return handles{ops.Add(s, ops.Mul(s, ops.RandomUniform(s, in[0]), shared), ops.RandomNormal(s, in[0]))}
	}
	f := counted(&traces, draw)
	kit.Run(t, kit.Parallel(t, 3), func(s scope) {
		for start := 0; start < 10; start += 2 {
			got := f.Call(s.Part(start, start+2), parallel.Shard(s, [2][3]float32{}))[0]
			want := kit.Must(ops.Eval(t.Context(), s.Device(), func(s scope) ops.Handle {
				return ops.Slice(s, parallel.AllGather(s, draw(s, handles{parallel.Shard(s, [10][3]float32{})})[0]), 0, start, start+2)
			}, ops.WithSeed(1, 2)))
			kit.Equal(t, kit.Must(parallel.AllGather(s, got).Read(t.Context())), want)
		}
	}, ops.WithSeed(1, 2))
	kit.Equal(t, traces.Load(), 1)
}

func TestAConstantThatCannotBeCopiedPastUlimitFailsItsTrace(t *testing.T) {
	kit.UnderUlimits(t, 400*kit.MiB, func(t *testing.T) {
		table := kit.Must(tensor.Zeros(tensor.Uint8, 250*kit.MiB))
		f := function.New("f", func(s scope, _ handles) handles { return handles{ops.Const(s, table)} })
		err := kit.Try(t, cpu.New(0), func(s scope) { f.Call(s) })
		kit.Error(t, err, tensor.ResourceExhausted, "ulimit")
	})
}
