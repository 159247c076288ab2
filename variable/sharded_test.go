package variable_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/sharded"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// counting returns 0, 1, 2 and so on, scaled, in a shape.
func counting(factor float32, shape ...int) *tensor.Tensor {
	values := make([]float32, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = factor * float32(i%2039)
	}
	return kit.Must(tensor.New(values, shape...))
}

func sharding(t testing.TB, replicas int) customdevice.Device {
	var devices []customdevice.Device
	for i := range replicas {
		devices = append(devices, kit.CPU(t, i))
	}
	return kit.Sharding(t, devices...)
}

func TestEachReplicaHoldsWholeBlocksOfALargeVariable(t *testing.T) {
	d := sharding(t, 4)
	table, small := kit.Variable(t, d, "table", counting(1, 1000, 10)), kit.Variable(t, d, "small", counting(1, 410, 10))
	own := kit.Variable(t, d, "own", counting(1, 1000, 10), variable.WithValuePerDevice())
	kit.Equal(t, []bool{table.Sharded(), small.Sharded(), own.Sharded()}, []bool{true, false, false})
	kit.Equal(t, table.String(), `sharded variable "table", float32[1000,10] on PARALLEL:0`)
	kit.Run(t, d, func(s *ops.Scope) {
		kit.Equal(t, sharded.Parts(s, table.Read(s)).Type().String(), "float32<[410,10], [410,10], [180,10], [0,10]>")
	})
	holds(t, table, counting(1, 1000, 10))

	choosy := kit.Must(parallel.New(cpu.Devices(2), parallel.WithSharding(40_001)))
	defer choosy.Close()
	kit.Equal(t, kit.Variable(t, choosy, "table", counting(1, 1000, 10)).Sharded(), false)
	kit.Equal(t, kit.Variable(t, choosy, "table", counting(1, 1001, 10)).Sharded(), true)
	kit.Equal(t, kit.Variable(t, sharding(t, 1), "table", counting(1, 1000, 10)).Sharded(), false)
}

func TestOpsAndGradientsGiveTheSameBitsForAShardedValue(t *testing.T) {
	type handle = ops.Handle
	ids := [][]int{{999, 0}, {410, 409}, {0, 0}, {820, 5}}
	for name, f := range map[string]func(s *ops.Scope, w handle) handle{
		"itself":    func(_ *ops.Scope, w handle) handle { return w },
		"broadcast": func(s *ops.Scope, w handle) handle { return ops.MulAdd(s, w, ops.Sum(s, w, 0), ops.Scalar(s, w, 3)) },
		"whole": func(s *ops.Scope, w handle) handle {
			return ops.Mul(s, ops.Const(s, counting(2, 1000, 10)), ops.Tanh(s, w))
		},
		"column":    func(s *ops.Scope, w handle) handle { return ops.Sub(s, w, ops.ExpandDims(s, ops.Max(s, w, 1), 1)) },
		"stretched": func(s *ops.Scope, w handle) handle { return ops.Add(s, w, ops.Fill(s, tensor.Float32, 1, 2, 1, 1)) },
		"reshaped":  func(s *ops.Scope, w handle) handle { return ops.Reshape(s, ops.Reshape(s, w, 1000, 10), 10, -1) },
		"extremes":  func(s *ops.Scope, w handle) handle { return ops.Mul(s, ops.Max(s, w), ops.Min(s, ops.Neg(s, w))) },
		"random":    func(s *ops.Scope, w handle) handle { return ops.Mul(s, w, ops.RandomNormal(s, w)) },
		"filled":    func(s *ops.Scope, w handle) handle { return ops.Concat(s, 0, w, ops.FillLike(s, w, 2)) },
		"half": func(s *ops.Scope, w handle) handle {
			return ops.Cast(s, ops.Sqrt(s, ops.Cast(s, w, tensor.BFloat16)), tensor.Float32)
		},
		"fixed ids": func(s *ops.Scope, w handle) handle { return ops.Gather(s, w, 0, ops.Const(s, ids)) },
		"columns":   func(s *ops.Scope, w handle) handle { return ops.Gather(s, w, 1, ops.Const(s, []int{3, 3})) },
		"own ids": func(s *ops.Scope, w handle) handle {
			return parallel.AllGather(s, ops.Gather(s, w, -2, parallel.Scatter(s, ops.Const(s, ids), 0)))
		},
		"varied": func(s *ops.Scope, w handle) handle {
			return parallel.AllReduce(s, ops.Mul(s, w, ops.Cast(s, parallel.DeviceIndex(s), tensor.Float32)), collective.Sum)
		},
		"finite": func(s *ops.Scope, w handle) handle {
			return ops.Where(s, ops.AllFinite(s, ops.Log(s, w), w), w, ops.Where(s, ops.AllFinite(s, w), ops.Neg(s, w), w))
		},
	} {
		results := func(t *testing.T, d customdevice.Device, traced bool) (all []*tensor.Tensor) {
			w := kit.Variable(t, d, "w", counting(1e-3, 1000, 10))
			body := func(s *ops.Scope, in []handle) []handle {
				tape := autodiff.Record(s)
				y := f(s, in[0])
				first := tape.Gradient(ops.Mul(s, y, y), in[0])
				return []handle{y, first, tape.Gradient(ops.Mul(s, first, first), in[0])}
			}
			if traced {
				inner := function.New(name, body)
				body = func(s *ops.Scope, in []handle) []handle { return inner.Call(s, in...) }
			}
			kit.Run(t, d, func(s *ops.Scope) {
				for _, h := range body(s, []handle{w.Read(s)}) {
					all = append(all, kit.Must(h.Read(t.Context())))
				}
			}, ops.WithSeed(1, 2))
			return all
		}
		t.Run(name, func(t *testing.T) {
			want := results(t, kit.Parallel(t, 5), false)
			kit.Equal(t, results(t, sharding(t, 5), false), want)
			kit.Equal(t, results(t, sharding(t, 5), true), want)
		})
	}
}

func TestAShardedValueCanBeKeptCapturedPrintedAndCopied(t *testing.T) {
	d, want := sharding(t, 3), counting(1, 1000, 10)
	w, copied := kit.Variable(t, d, "w", want), kit.Variable(t, kit.CPU(t, 9), "copied", counting(0, 1000, 10))
	var kept ops.Handle
	kit.Run(t, d, func(s *ops.Scope) {
		kept = s.Keep(w.Read(s))
		copied.Assign(s, kept)
		w.AssignSub(s, ops.Const(s, want))
	})
	defer kept.Release()
	holds(t, copied, want)
	holds(t, w, counting(0, 1000, 10))
	kit.Is(t, kept, want)
	kit.Equal(t, strings.Contains(kept.String(), "shape=[1000,10]"), true)
	restore := function.New("restore", func(s *ops.Scope, _ []ops.Handle) []ops.Handle { w.AssignAdd(s, kept); return nil })
	kit.Run(t, d, func(s *ops.Scope) { restore.Call(s) })
	holds(t, w, want)
	kit.Refused(t, d, func(s *ops.Scope) { ops.Gather(s, w.Read(s), 0, parallel.Shard(s, []int{1, 1000})) }, "index 1000", "below 1000")
}

func TestRowsCanBeReadAndAssigned(t *testing.T) {
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), sharding(t, 3)} {
		w := kit.Variable(t, d, "w", counting(0, 9000, 1))
		kit.Run(t, d, func(s *ops.Scope) {
			indices := ops.Const(s, []int{8999, -1, 5, 9000, 5})
			w.AssignRows(s, indices, ops.Const(s, [][]float32{{1}, {2}, {3}, {4}, {5}}))
			rows := w.ReadRows(s, indices)
			if w.Sharded() {
				rows = parallel.AllReduce(s, rows, collective.Sum)
			}
			kit.Is(t, rows, [][]float32{{1}, {0}, {5}, {0}, {5}})
		})
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Sum(s, w.Read(s)), float32(6)) })
		kit.Refused(t, d, func(s *ops.Scope) { w.ReadRows(s, ops.Const(s, []int32{1})) }, "vector of int64")
		kit.Refused(t, d, func(s *ops.Scope) { w.AssignRows(s, ops.Const(s, []int{1}), ops.Const(s, []float32{1})) }, "the new rows are")
	}
}
