package ops_test

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestAMeanSurvivesASumThatOverflows(t *testing.T) {
	inf := float32(math.Inf(1))
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		tape := autodiff.Record(s)
		x := ops.Const(s, [][]float32{{3e38, 3e38, 3e38, 3e38}, {3e38, -3e38, 3e38, -1e38}, {0x1p-147, 0, 0, 0}, {1, inf, 1, 1}})
		means := ops.Mean(s, x, -1)
		kit.Is(t, ops.Mul(s, means, ops.Const(s, []float32{1, 1, 0x1p127, 1})), []float32{3e38, 5e37, 0x1p-22, inf})
		kit.Is(t, ops.Sum(s, tape.Gradient(ops.Sum(s, means), x), 1), []float32{1, 1, 1, 1})
		kit.Is(t, ops.Mean(s, ops.Const(s, []float64{1.5e308, 1.7e308})), 1.6e308)
		kit.Is(t, ops.AveragePool2D(s, ops.Const(s, [][][][]float64{{{{1.5e308}, {1.7e308}}}}), 1, 2), [][][][]float64{{{{1.6e308}}}})
	})
	kit.Run(t, kit.Parallel(t, 4), func(s *ops.Scope) {
		tape, x := autodiff.Record(s), parallel.Shard(s, [][]float32{{3e38, 1}, {3e38, 2}, {3e38, 6}})
		means := parallel.Mean(s, x, 0)
		kit.Is(t, means, []float32{3e38, 3})
		kit.Is(t, parallel.Sum(s, tape.Gradient(ops.Sum(s, means), x), 0), []float32{1, 1})
	})
}
