package train_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
)

// It times whole jobs, their tracing included, over sequences of 100 lengths in turn.
func BenchmarkManyShapes(b *testing.B) {
	for _, width := range []int{16, 256} {
		for _, rounds := range []int{1, 3, 30} {
			turn := func(eager bool) func() float64 {
				return func() float64 {
					d := kit.Over(b, cpu.Devices(2)...)
					defer d.Close()
					model, variables, err := nn.Build(b.Context(), d, 0, func(b *nn.Builder) nn.Layer {
						return nn.Sequential{nn.NewDense(b, "in", 1, width), nn.GELU(), nn.NewDense(b, "hidden", width, width), nn.NewLayerNorm(b, "norm", width)}
					})
					kit.OK(b, err)
					job := train.Job{
						Data: slices.Repeat(rising(100), rounds), Epochs: 1, Eager: eager,
						Optimizer: kit.Must(train.NewAdam(b.Context(), variables)), Schedule: train.Constant(1e-3),
						Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
							y := model.Forward(s, ops.ExpandDims(s, in[0], 2))
							return ops.Mul(s, y, y)
						},
					}
					start := time.Now()
					kit.Must(train.Fit(b.Context(), job))
					return 1 / time.Since(start).Seconds()
				}
			}
			b.Run(fmt.Sprintf("width %d/%d rounds", width, rounds), func(b *testing.B) {
				b.ReportMetric(kit.Ratios(b, turn(true), turn(false))[1], "traced/eager")
			})
		}
	}
}
