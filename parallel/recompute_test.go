package parallel_test

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

func TestProcessesRecomputeAPartlyFrozenModelToTheBitsOfOne(t *testing.T) {
	fit := func(d customdevice.Device, wrap func(nn.Layer) nn.Layer, eager bool) float64 {
		model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
			return wrap(nn.Sequential{nn.NewGRU(b, "gru", 1, 3), nn.NewBatchNorm(b, "norm", 3), nn.Dropout(0.2), nn.NewLSTM(b.Frozen(tensor.BFloat16), "lstm", 3, 2)})
		})
		kit.OK(t, err)
		kit.Destroy(t, variables...)
		return kit.Must(train.Fit(t.Context(), train.Job{
			Data:      kit.Must(dataset.NewTable([]any{[][][]float32{{{1}, {2}}, {{-1}, {0}}, {{3}, {1}}, {{0}, {-2}}}}, 4)),
			Loss:      func(s *ops.Scope, fields []ops.Handle) ops.Handle { return model.Forward(s, fields[0]) },
			Optimizer: kit.Must(train.NewSGD(t.Context(), variables)), Schedule: train.Constant(1), Steps: 3, Eager: eager,
		})).Loss
	}
	want := fit(kit.Parallel(t, 3), func(layer nn.Layer) nn.Layer { return layer }, false)
	for _, eager := range []bool{false, true} {
		inProcesses(t, []int{2, 1}, func(_ int, d customdevice.Device) { kit.Equal(t, fit(d, nn.Recompute, eager), want) })
	}
}
