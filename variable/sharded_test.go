package variable_test

import (
	"bytes"
	"strings"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/internal/sharded"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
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
			kit.Is(t, w.ReadRows(s, indices), [][]float32{{1}, {0}, {5}, {0}, {5}})
		})
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Sum(s, w.Read(s)), float32(6)) })
		kit.Refused(t, d, func(s *ops.Scope) { w.ReadRows(s, ops.Const(s, []int32{1})) }, "vector of int64")
		kit.Refused(t, d, func(s *ops.Scope) { w.AssignRows(s, ops.Const(s, []int{1}), ops.Const(s, []float32{1})) }, "the new rows are")
	}
}

func TestAnyReplicaCanNameAnyRow(t *testing.T) {
	for _, d := range []customdevice.Device{kit.Parallel(t, 3), sharding(t, 3)} {
		w := kit.Variable(t, d, "w", counting(0, 9000))
		kit.Run(t, d, func(s *ops.Scope) {
			indices := parallel.Shard(s, []int{8999, 5, -1, 0, 5})
			w.AssignRows(s, indices, parallel.Shard(s, []float32{1, 2, 3, 4, 5}))
			w.AssignRows(s, parallel.Shard(s, []int{4096, 7, 8192}), ops.Const(s, []float32{10}))
			kit.Is(t, parallel.AllGather(s, w.ReadRows(s, indices)), []float32{1, 5, 0, 4, 5})
			kit.Is(t, parallel.AllGather(s, w.ReadRows(s, parallel.Shard(s, []int{7}))), []float32{10})
			kit.Is(t, ops.Sum(s, w.Read(s)), float32(40))
		})
		kit.Refused(t, d, func(s *ops.Scope) { w.AssignRows(s, ops.Const(s, []int{1}), parallel.Shard(s, []float32{1, 2, 3})) }, "drift apart")
		kit.Refused(t, d, func(s *ops.Scope) {
			backprop.SumRows(s, w.Type(), backprop.Lookups{Indices: ops.Const(s, []int{1}), Values: ops.Const(s, []float32{1})})
		}, "the value is mirrored")
	}
}

func TestRowsMayComeFromTheTableThatTheyGoTo(t *testing.T) {
	const rows = 1 << 16
	backward := make([]int, rows)
	for i := range backward {
		backward[i] = rows - 1 - i
	}
	d := kit.CPU(t, 0)
	a, b := kit.Variable(t, d, "a", backward), kit.Variable(t, d, "b", backward)
	for name, body := range map[string]func(s *ops.Scope, indices ops.Handle){
		"reversed":    func(s *ops.Scope, indices ops.Handle) { a.AssignRows(s, indices, a.Read(s)) },
		"own indices": func(s *ops.Scope, indices ops.Handle) { a.AssignRows(s, a.Read(s), indices) },
		"swapped": func(s *ops.Scope, indices ops.Handle) {
			x, y := a.Read(s), b.Read(s)
			a.AssignRows(s, indices, y)
			b.AssignRows(s, indices, x)
		},
	} {
		result := func(step func(s *ops.Scope, indices ops.Handle)) []byte {
			kit.Run(t, d, func(s *ops.Scope) {
				for _, v := range []*variable.Variable{a, b} { // in memory that the device owns
					v.Assign(s, ops.Abs(s, ops.Const(s, backward)))
				}
			})
			kit.Run(t, d, func(s *ops.Scope) { step(s, ops.Const(s, backward)) })
			return weightsOf(t, variables{a, b})
		}
		traced := function.New(name, func(s *ops.Scope, in []ops.Handle) []ops.Handle { body(s, in[0]); return nil })
		if !bytes.Equal(result(func(s *ops.Scope, indices ops.Handle) { traced.Call(s, indices) }), result(body)) {
			t.Errorf("%s: the traced step gives other values than the eager one", name)
		}
	}
}

// Gathering the second variable drops all that has been gathered before.
func TestWhatFollowsFromAShardedValueOutlivesIt(t *testing.T) {
	onProcesses(t, []int{1, 1}, parallel.WithSharding(0), func(process int, d customdevice.Device) {
		small, large := kit.Must(variable.New(t.Context(), d, "small", counting(1, 2, 8192))), kit.Must(variable.New(t.Context(), d, "large", counting(1, 2048, 2048)))
		kit.Run(t, d, func(s *ops.Scope) {
			w := small.Read(s)
			turned := ops.Transpose(s, w, 1, 0)
			back, element := ops.Transpose(s, turned, 1, 0), ops.Slice(s, ops.Slice(s, turned, 0, 7, 8), 1, 0, 1)
			var inner ops.Handle
			autodiff.Record(s)
			autodiff.Recompute(s, func(s *ops.Scope) []ops.Handle {
				inner = ops.MatMul(s, ops.Const(s, counting(1, 1, 2)), w)
				return []ops.Handle{ops.Neg(s, inner)}
			})
			ops.Sum(s, large.Read(s))
			if process == 0 {
				kit.Equal(t, strings.Count(back.String()+inner.String(), "not gathered now"), 2)
				kit.Is(t, element, [][]float32{{7}})
			}
			w.Release()
			ops.Sum(s, large.Read(s))
			turned.Release()
			kit.Is(t, back, counting(1, 2, 8192))
		})
		var kept ops.Handle
		kit.Run(t, d, func(s *ops.Scope) { kept = s.Keep(small.Read(s)) })
		kit.Run(t, d, func(s *ops.Scope) {
			turned := ops.Transpose(s, kept, 1, 0)
			ops.Sum(s, large.Read(s))
			kept.Release()
			kit.Is(t, ops.Transpose(s, turned, 1, 0), counting(1, 2, 8192))
		})
	})
}

func TestProcessesMustShardAlike(t *testing.T) {
	var processes sync.WaitGroup
	for process, transport := range testutil.MemoryTransports(2) {
		processes.Go(func() {
			_, err := parallel.Join(t.Context(), transport, []customdevice.Device{kit.CPU(t, 0)}, []parallel.Option{nil, parallel.WithSharding(0)}[process])
			kit.Error(t, err, tensor.InvalidArgument, "which variables to shard", "process 0 has none")
		})
	}
	processes.Wait()
	_, err := parallel.New([]customdevice.Device{kit.CPU(t, 0)}, parallel.WithSharding(-5))
	kit.Error(t, err, tensor.InvalidArgument, "WithSharding was given -5")
}
