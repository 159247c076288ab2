package nn_test

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// A wrapping says what is done to each block of a model, and to each group of blocks.
type wrapping struct{ block, group func(nn.Layer) nn.Layer }

func asItIs(layer nn.Layer) nn.Layer { return layer }

var (
	notRecomputed = wrapping{asItIs, asItIs}
	byBlock       = wrapping{nn.Recompute, asItIs}
	byGroup       = wrapping{asItIs, nn.Recompute}
	nested        = wrapping{nn.Recompute, nn.Recompute}
)

// stack makes as many groups of residual blocks as each has blocks.
func (w wrapping) stack(count int, branch func(name string) nn.Layer) (groups nn.Sequential) {
	for i := range count {
		var blocks nn.Sequential
		for j := range count {
			layer := branch(fmt.Sprintf("%d.%d", i, j))
			blocks = append(blocks, w.block(nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Add(s, x, layer.Forward(s, x)) })))
		}
		groups = append(groups, w.group(blocks))
	}
	return groups
}

// waves returns a float32 tensor whose elements differ.
func waves(shape ...int) *tensor.Tensor {
	values := make([]float32, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = float32(math.Sin(float64(i * i)))
	}
	return kit.Must(tensor.New(values, shape...))
}

func TestRecomputingChangesNoBitOfAJobAndAddsNoCollective(t *testing.T) {
	type outcome struct {
		Variables  [][]byte
		Metrics    map[string]float64
		AllReduces int64
	}
	fit := func(w wrapping, job train.Job, united bool) (o outcome) {
		var count atomic.Int64
		d := kit.Parallel(t, 2)
		if !united {
			counting := kit.Before(kit.CPU(t, 1), "AllReduce", func(context.Context) error { count.Add(1); return nil })
			d = kit.Over(t, kit.CPU(t, 0), counting, kit.CPU(t, 2), kit.CPU(t, 3))
		}
		model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
			shared := nn.NewDense(b, "shared", 4, 4)
			report := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { train.Report(s, "inside", x); return x })
			return w.stack(2, func(name string) nn.Layer {
				return nn.Sequential{nn.NewDense(b, name, 4, 4), nn.NewBatchNorm(b, name+".norm", 4), nn.ReLU(), nn.Dropout(0.3), report, shared}
			})
		})
		kit.OK(t, err)
		kit.Destroy(t, variables...)
		optimizer := kit.Must(train.NewSGD(t.Context(), variables))
		job.Data = kit.Must(dataset.NewTable([]any{waves(7, 4)}, 7))
		job.Optimizer, job.Schedule, job.Steps, job.Seed = optimizer, train.Constant(0.1), 2, 5
		job.Loss = func(s *ops.Scope, fields []ops.Handle) ops.Handle { return ops.Tanh(s, model.Forward(s, fields[0])) }
		progress, err := train.Fit(t.Context(), job)
		kit.OK(t, err)
		for _, v := range variables {
			o.Variables = append(o.Variables, kit.Must(ops.Eval(t.Context(), nil, v.Read)).Bytes())
		}
		o.Metrics, o.AllReduces = progress.Metrics, count.Load()
		return o
	}
	for _, job := range []train.Job{{MicroBatch: 4}, {Eager: true}, {}, {MicroBatch: 4, Eager: true}}[:kit.Size(4, 2)] {
		for _, united := range []bool{false, true} {
			kit.Equal(t, fit(nested, job, united), fit(notRecomputed, job, united))
		}
	}
}

func TestRecomputingLowersThePeakOfMemory(t *testing.T) {
	kit.SkipIfShort(t)
	const count, rows, width = 4, 1024, 16
	peak := func(w wrapping, traced bool) (activations int64) {
		d := kit.CPU(t, 0)
		model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
			return w.stack(count, func(name string) nn.Layer {
				return nn.Sequential{nn.NewDense(b, name, width, width), nn.Tanh(), nn.Tanh(), nn.Tanh(), nn.Tanh()}
			})
		})
		kit.OK(t, err)
		kit.Destroy(t, variables...)
		var pass function.Body = func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			tape := autodiff.Record(s)
			return autodiff.Gradients(tape, parallel.Sum(s, model.Forward(s, in[0])), variables...)
		}
		kit.Run(t, d, func(s *ops.Scope) {
			x := parallel.Shard(s, waves(rows, width))
			if traced {
				function.New("pass", pass).Call(s, x)
			} else {
				pass(s, []ops.Handle{x})
			}
		})
		held := d.Memory() // so little is not given back, so this is the most that was ever needed
		return (held.InUse + held.Pooled) / (rows * width * 4)
	}
	for _, traced := range []bool{false, true} {
		plain, blocks, groups, both := peak(notRecomputed, traced), peak(byBlock, traced), peak(byGroup, traced), peak(nested, traced)
		t.Logf("traced %v: %d, %d, %d, %d activations", traced, plain, blocks, groups, both)
		if 2*blocks > plain || 2*groups > plain || both >= min(blocks, groups) {
			t.Errorf("traced %v: the peak is %d activations, %d by blocks, %d by groups and %d by both", traced, plain, blocks, groups, both)
		}
	}
}
