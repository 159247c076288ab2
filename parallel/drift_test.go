package parallel_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func traced(s *ops.Scope, body func(*ops.Scope, []ops.Handle) ops.Handle, args ...ops.Handle) ops.Handle {
	return function.New("f", func(s *ops.Scope, args []ops.Handle) []ops.Handle { return []ops.Handle{body(s, args)} }).Call(s, args...)[0]
}

// Each gives a mirrored value of x, in another way.
var mirroredValues = map[string]func(s *ops.Scope, x float32) ops.Handle{
	"replicated": func(s *ops.Scope, x float32) ops.Handle { return parallel.Replicate(s, x) },
	"filled":     func(s *ops.Scope, x float32) ops.Handle { return ops.Fill(s, tensor.Float32, float64(x)) },
	"scaled":     func(s *ops.Scope, x float32) ops.Handle { return ops.Scale(s, kit.Scalar(s, 1), float64(x)) },
	"transferred": func(s *ops.Scope, x float32) ops.Handle {
		return parallel.Replicate(s, kit.Scalar(s.On(cpu.New(9)), x))
	},
	"a trace's constant": func(s *ops.Scope, x float32) ops.Handle {
		return traced(s, func(s *ops.Scope, _ []ops.Handle) ops.Handle { return kit.Scalar(s, x) })
	},
	"a trace's argument": func(s *ops.Scope, x float32) ops.Handle {
		return traced(s, func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.ReLU(s, in[0]) }, kit.Scalar(s, x))
	},
	"one of two sums": func(s *ops.Scope, x float32) ops.Handle {
		var sums []ops.Handle
		for _, value := range []float32{1, 2} {
			sums = append(sums, parallel.AllReduce(s, parallel.Vary(s, kit.Scalar(s, value)), collective.Max))
		}
		return sums[int(x)-1]
	},
}

func TestAStepThatWouldMakeAMirroredVariableDriftFails(t *testing.T) {
	for name, value := range mirroredValues {
		t.Run(name, func(t *testing.T) {
			inProcesses(t, []int{1, 2, 1}, func(process int, d customdevice.Device) {
				d = kit.Before(d, "none", nil) // a wrapper changes nothing
				ctx, own := context.Background(), float32(1+process/2)
				sound, w := kit.Must(variable.New(ctx, d, "sound", float32(0))), kit.Must(variable.New(ctx, d, "w", float32(0)))
				kit.Error(t, try(d, func(s *ops.Scope) {
					sound.AssignAdd(s, value(s, 1))
					w.AssignAdd(s, value(s, own))
				}), tensor.InvalidArgument, `variable "w"`, "process 2")

				var kept ops.Handle
				kit.Equal(t, try(d, func(s *ops.Scope) { kept = s.Keep(value(s, own)) }), nil)
				kit.Error(t, try(d, func(s *ops.Scope) { w.Assign(s, kept) }), tensor.InvalidArgument, `variable "w"`)
				_, err := variable.New(ctx, d, "new", kept)
				kit.Error(t, err, tensor.InvalidArgument, `variable "new"`)

				kit.Equal(t, try(d, func(s *ops.Scope) {
					w.AssignAdd(s, value(s, 2))
					is(t, sound.Read(s), float32(0))
					is(t, w.Read(s), float32(2))
				}), nil)
			})
		})
	}
}

func TestAMirroredVariableThatOnlySomeProcessesAssignFailsTheStep(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
		w := kit.Must(variable.New(context.Background(), d, "w", 0))
		kit.Error(t, try(d, func(s *ops.Scope) {
			if process == 0 {
				w.Assign(s, ops.Const(s, 1))
			}
		}), tensor.InvalidArgument, `variable "w"`, "process 1 gives it no new value")
	})
}

func TestProcessesMayHaveTheirOwnConstantsWhereNothingDrifts(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
		ctx := context.Background()
		pair := []*variable.Variable{kit.Must(variable.New(ctx, d, "a", 0)), kit.Must(variable.New(ctx, d, "b", 0))}
		each := kit.Must(variable.New(ctx, d, "each", 0, variable.WithValuePerDevice()))
		kit.Equal(t, try(d, func(s *ops.Scope) {
			own := parallel.Replicate(s, process+1)
			each.Assign(s, own)
			pair[process].AssignAdd(s, parallel.Sum(s, parallel.Vary(s, own))) // in either order
			pair[1-process].AssignAdd(s, ops.Add(s, own, ops.Const(s, 2-process)))
		}), nil)
		kit.Equal(t, try(d, func(s *ops.Scope) {
			is(t, ops.Mul(s, pair[0].Read(s), pair[1].Read(s)), 9)
			is(t, parallel.AllGather(s, each.Read(s)), []int{1, 2})
		}), nil)
	})
}

func TestTrainingReadsNoWeightsToCompareThem(t *testing.T) {
	for _, job := range []train.Job{{}, {Eager: true}, {MicroBatch: 2}} {
		inProcesses(t, []int{1, 2}, func(_ int, d customdevice.Device) {
			var reads atomic.Int32
			d = customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
				if call.Name() == "Download" && len(call.Operands[0].Type().Shape()) == 2 {
					reads.Add(1)
				}
				return next(ctx, call)
			}, customdevice.WithWholeCalls())
			ctx, job := context.Background(), job
			model, variables, err := nn.Build(ctx, d, 0, func(b *nn.Builder) nn.Layer {
				return nn.Sequential{nn.NewDense(b, "dense", 1, 2), nn.Dropout(0.5)}
			})
			kit.Must(0, err)
			start, stop := customdevice.Span(d)
			job.Data = kit.Must(dataset.NewTable([]any{[][]float32{{1}, {2}, {3}, {4}, {5}, {6}, {7}}}, 5, dataset.WithPartition(start, stop, 3)))
			job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return model.Forward(s, in[0]) }
			job.Optimizer, job.Schedule, job.Steps = kit.Must(train.NewAdam(ctx, variables)), train.Cosine(0.1, 4), 4
			var before int32
			job.AfterStep = func(p train.Progress) error {
				if now := reads.Load(); p.Steps > 1 && p.Steps < 4 && now != before {
					t.Errorf("step %d read %d weights", p.Steps, now-before)
				}
				before = reads.Load()
				return nil
			}
			kit.Must(train.Fit(ctx, job))
		})
	}
}

func TestCollectivesRefuseProcessesThatDisagreeOnTypes(t *testing.T) {
	collectives := map[string]func(*ops.Scope, ops.Handle) ops.Handle{
		"AllReduce":     func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.AllReduce(s, x, collective.Sum) },
		"Reduce":        func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Reduce(s, x, collective.Sum, 0) },
		"ReduceScatter": func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.ReduceScatter(s, x, collective.Sum) },
		"Broadcast":     func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Broadcast(s, x, 0) },
		"Gather":        func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Gather(s, x, 0) },
		"Scatter":       func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Scatter(s, x, 0) },
		"Permute":       func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Permute(s, x, []int{1, 0}) },
		"AllGather":     parallel.AllGather,
		"AllToAll":      parallel.AllToAll,
	}
	zeros := func(dtype tensor.DType, shape ...int) *tensor.Tensor { return kit.Must(tensor.Zeros(dtype, shape...)) }
	others := []*tensor.Tensor{zeros(tensor.Int32, 2, 4), zeros(tensor.Float32, 4, 2), zeros(tensor.Float32, 2, 2, 2), zeros(tensor.Float32, 4, 4)}
	for name, meet := range collectives {
		t.Run(name, func(t *testing.T) {
			inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
				for _, other := range others {
					for _, eager := range []bool{true, false} {
						kit.Error(t, try(d, func(s *ops.Scope) {
							x := parallel.Vary(s, ops.Const(s, []*tensor.Tensor{zeros(tensor.Float32, 2, 4), other}[process]))
							if eager {
								x = meet(s, x)
							} else {
								x = traced(s, func(s *ops.Scope, in []ops.Handle) ops.Handle { return meet(s, in[0]) }, x)
							}
							if got, err := parallel.Unpack(s, x)[0].Read(s.Context()); err == nil {
								t.Errorf("process %d read %v", process, got)
							}
						}), tensor.InvalidArgument, "member 0 asked for", "member 1 asked for")
					}
				}
			})
		})
	}
}
