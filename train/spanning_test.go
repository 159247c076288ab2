package train_test

import (
	"context"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A weighing makes a loss of each token's own, the mask of the real tokens, and a variable that is not trained.
type weighing func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle

// maskedJob takes a step on two sequences, of three real tokens and of one.
func maskedJob(d customdevice.Device, microBatch int, weigh weighing) train.Job {
	ctx := context.Background()
	w, state := kit.Must(variable.New(ctx, d, "w", float32(1))), kit.Must(variable.New(ctx, d, "state", float32(1)))
	return train.Job{
		Data:      kit.Must(dataset.NewTable([]any{[][]float32{{1, 2, 3}, {10, 0, 0}}, [][]float32{{1, 1, 1}, {1, 0, 0}}}, 2)),
		Optimizer: kit.Must(train.NewSGD(ctx, []*variable.Variable{w})), Variables: []*variable.Variable{w},
		Schedule: train.Constant(1), Steps: 1, MicroBatch: microBatch,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return weigh(s, ops.Mul(s, in[0], w.Read(s)), in[1], state)
		},
	}
}

func byRealTokens(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
	return ops.Div(s, ops.Mul(s, each, mask), parallel.Mean(s, mask))
}

func onEachKindOfStep(t *testing.T, test func(t *testing.T, d customdevice.Device, eager bool)) {
	for _, d := range []customdevice.Device{cpu.New(0), kit.Over(t, cpu.Devices(2)...)} {
		test(t, d, false)
		test(t, d, true)
	}
}

func init() {
	own := *kit.Must(customdevice.LookupOp("FillLike"))
	own.Name = "OwnFillLike"
	if err := customdevice.Register(own); err != nil {
		panic(err)
	}
}

func TestALossThatSpansTheBatchIsRefusedInParts(t *testing.T) {
	for name, c := range map[string]struct {
		cause string
		weigh weighing
	}{
		"a mean": {"Sum", byRealTokens},
		"a gathering": {"AllGather", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, ops.Sum(s, parallel.AllGather(s, mask)))
		}},
		"a count": {"Sum", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, parallel.Sum(s, ops.FillLike(s, each, 1)))
		}},
		"a metric": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			train.Report(s, "per token", byRealTokens(s, each, mask, nil))
			return each
		}},
		"by way of a variable": {"Sum", func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle {
			state.Assign(s, parallel.AllReduce(s, ops.Sum(s, mask), collective.Max))
			return ops.Div(s, each, state.Read(s))
		}},
		"by way of the host": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			tokens, _ := parallel.Sum(s, mask).Read(s.Context()) // its error is the step's
			return ops.Div(s, each, ops.Const(s, tokens))
		}},
		"by way of a registered op's attribute": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			tokens, _ := parallel.Sum(s, mask).Read(s.Context()) // its error is the step's
			values, err := tensor.Values[float32](tokens)
			if err != nil {
				return each
			}
			return ops.Div(s, each, ops.Apply(s, "OwnFillLike", customdevice.Attrs{"value": float64(values[0])}, each))
		}},
		"a sum on each replica": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, ops.Sum(s, ops.Reshape(s, mask, -1)))
		}},
		"a mean on each replica": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Mul(s, each, ops.Mean(s, mask, 0))
		}},
		"a moved axis": {"Max", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Mul(s, each, ops.Max(s, ops.Sum(s, ops.Transpose(s, ops.ExpandDims(s, mask, 0, -1)), 0, 3), 1))
		}},
		"a running sum of rearranged examples": {"CumSum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			sorted, _ := ops.TopK(s, ops.Tile(s, ops.Flip(s, ops.PadReflect(s, mask, 1, 1, 1), 1), 2), 1, 6)
			return ops.Mul(s, each, ops.CumSum(s, ops.StridedSlice(s, sorted, 1, 0, ops.End, 2), 0))
		}},
		"ranks among the examples": {"ArgSort", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Mul(s, each, ops.Cast(s, ops.ArgSort(s, each, 0, ops.Ascending), each.DType()))
		}},
		"pairs of examples": {"MatMul", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Sum(s, ops.MatMul(s, each, each, ops.TransposeB), 1)
		}},
		"a penalty that is not linear": {"Sum", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Add(s, each, ops.Tanh(s, ops.Mean(s, each)))
		}},
		"a count that is read and the same in each part": {"Sum", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			tokens, _ := parallel.Sum(s, ops.FillLike(s, mask, 1)).Read(s.Context()) // its error is the step's
			return ops.Div(s, each, ops.Const(s, tokens))
		}},
		"the rows as a factor": {"parallel.Rows", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Scale(s, each, float64(parallel.Rows(each)))
		}},
		"the rows as a constant": {"parallel.Rows", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, kit.Scalar(s, float32(parallel.Rows(mask))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
				job := maskedJob(d, 1, c.weigh)
				job.Eager = eager
				_, err := train.Fit(t.Context(), job)
				kit.Error(t, err, tensor.InvalidArgument, c.cause+" at train/spanning_test.go", "AllowPartStatistics")
				kit.Equal(t, scalarOf(job.Variables[0]), 1)

				job.MicroBatch = 2
				kit.Equal(t, endingOf(job), endingOf(maskedJob(d, 0, c.weigh)))
			})
		})
	}
}

func TestWhatSpansTheBatchAndChangesNoResultIsNotRefused(t *testing.T) {
	for name, weigh := range map[string]weighing{
		"unused": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			parallel.Mean(s, mask)
			return ops.Scale(s, each, 2)
		},
		"counted": func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle {
			state.AssignAdd(s, parallel.Sum(s, mask))
			return each
		},
		"logged": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			_, _ = parallel.Mean(s, each).Read(s.Context()) // its error is the step's
			return each
		},
		"logged before a constant": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			_, _ = parallel.Sum(s, mask).Read(s.Context()) // its error is the step's
			return ops.Scale(s, each, 2)
		},
		"a penalty": func(s *ops.Scope, each, _ ops.Handle, state *variable.Variable) ops.Handle {
			squares := ops.Mul(s, each, each)
			return ops.Sub(s, ops.Add(s, each, ops.Scale(s, parallel.Mean(s, squares), 0.25)), ops.Div(s, ops.Mean(s, each), state.Read(s)))
		},
		"a mean as a metric": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			train.Report(s, "real", ops.BroadcastLike(s, parallel.Mean(s, mask), each))
			return each
		},
		"within each example": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			row := ops.ExpandDims(s, each, 1)
			squares := ops.Sum(s, ops.Softmax(s, ops.MatMul(s, row, row, ops.TransposeA)), 1)
			return ops.Div(s, ops.Sum(s, ops.Mul(s, squares, each), -1), ops.Sum(s, ops.Transpose(s, mask), 0))
		},
		"steps of time that are stacked": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Sum(s, ops.Reshape(s, ops.Concat(s, 0, each, mask), 2, -1, 3), 0)
		},
		"a gradient penalty": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			tape := autodiff.Record(s)
			return tape.Gradient(ops.Sum(s, ops.Mul(s, each, each)), each)
		},
		"the rows of data from the host": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			offsets := parallel.Shard(s, slices.Repeat([][]float32{{1}}, parallel.Rows(each)))
			return ops.Scale(s, ops.Add(s, each, offsets), 2)
		},
		"the rows, and then a draw": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			halves := ops.Fill(s, tensor.Float32, 0.5, parallel.Rows(each))
			return ops.Mul(s, ops.Mul(s, each, ops.RandomUniform(s, each)), ops.Max(s, halves))
		},
		"for its type": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Mul(s, each, ops.FillLike(s, parallel.Sum(s, mask, 0), 3))
		},
		"of no example": func(s *ops.Scope, each, _ ops.Handle, state *variable.Variable) ops.Handle {
			return ops.Mul(s, each, parallel.Sum(s, parallel.Vary(s, state.Read(s))))
		},
		"the rows as a length": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			halves := ops.Fill(s, tensor.Float32, 0.5, parallel.Rows(each))
			return nn.GELU().Forward(s, ops.Mul(s, each, ops.Max(s, halves)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
				job := maskedJob(d, 1, weigh)
				job.Eager = eager
				kit.Equal(t, endingOf(job), endingOf(maskedJob(d, 0, weigh)), testutil.TensorsWithin(1e-6, 0))
			})
		})
	}
}

func TestALossThatShardsDataIsCalledOnceForEachPart(t *testing.T) {
	for _, d := range []customdevice.Device{cpu.New(0), kit.Over(t, cpu.Devices(2)...)} {
		seen := 0
		job := maskedJob(d, 1, func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			seen += parallel.Rows(each)
			return ops.Scale(s, ops.Add(s, each, parallel.Shard(s, [][]float32{{1}})), 2)
		})
		job.Eager = true
		kit.Must(train.Fit(t.Context(), job))
		kit.Equal(t, seen, 2)
	}
}

func TestBatchNormDoesNotExcuseWhatSpansTheBatchBeforeIt(t *testing.T) {
	job := noisyJob(cpu.New(0), kit.Must(dataset.NewTable(examples(0, 8), 8)), 4, true)
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return loss(s, []ops.Handle{ops.Sub(s, in[0], parallel.Mean(s, in[0], 0))})
	}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "spanning_test.go")
}

func TestStatisticsOfAPartCanBeMeant(t *testing.T) {
	onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
		job := maskedJob(d, 1, byRealTokens)
		job.Eager, job.AllowPartStatistics = eager, true
		kit.Equal(t, endingOf(job).Progress.Loss, (6.0/3+10)/2, testutil.TensorsWithin(1e-6, 0))
	})
}

func TestNoLayerIsTakenForOneThatSpansTheBatch(t *testing.T) {
	for _, microBatch := range []int{1, 2, 4} {
		onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
			model, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) nn.Layer {
				return nn.Sequential{
					nn.NewEmbedding(b, "embedding", 4, 4), nn.NewLayerNorm(b, "norm", 4), nn.NewCausalAttention(b, "attention", 4, 2), nn.Dropout(0.5),
					nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.ExpandDims(s, x, -1) }),
					nn.NewConv2D(b, "conv", 1, 2, 1), nn.MaxPool2D(2), nn.AveragePool2D(1), nn.GELU(), nn.ChannelsFirst(), nn.Flatten(), nn.NewDense(b, "out", 8, 4),
				}
			})
			kit.OK(t, err)
			kit.Must(train.Fit(t.Context(), train.Job{
				Data:      kit.Must(dataset.NewTable([]any{slices.Repeat([][]int32{{0, 1, 2, 3}}, 8), make([]int32, 8)}, 8)),
				Optimizer: kit.Must(train.NewSGD(t.Context(), variables)), Schedule: train.Constant(1), Steps: 1, MicroBatch: microBatch, Eager: eager,
				Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
					return nn.CrossEntropy(s, model.Forward(s, in[0]), in[1])
				},
			}))
		})
	}
}
