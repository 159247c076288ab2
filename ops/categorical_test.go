package ops_test

import (
	"context"
	"fmt"
	"math"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Each row gets one of its two likeliest classes, at a temperature of 0.8.
func ExampleCategorical() {
	fmt.Println(ops.Eval(context.Background(), cpu.New(0), func(s *ops.Scope) ops.Handle {
		logits := ops.Const(s, [][]float32{{0, 3, 2.9, 3}, {5, 5, 1, 0}})
		best, classes := ops.TopK(s, logits, -1, 2)
		drawn := ops.Categorical(s, ops.Scale(s, best, 1/0.8))
		return ops.GatherElements(s, classes, -1, ops.ExpandDims(s, drawn, -1))
	}, ops.WithSeed(1, 0)))
	// Output: [[1], [0]] <nil>
}

func TestClassesAreDrawnWithTheirProbabilities(t *testing.T) {
	t.Parallel()
	const draws, offset = 20000, 1e6 // at which a float32 has only four bits of fraction
	logits := []float32{offset, offset + 1, float32(math.Inf(-1)), offset - 2}
	total := 1 + math.E + math.Exp(-2)
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		drawn := ops.Categorical(s, ops.Tile(s, ops.Const(s, logits), draws, 1))
		counts := kit.Must(ops.Sum(s, ops.OneHot(s, drawn, len(logits), tensor.Float64), 0).Read(t.Context()))
		for class, count := range kit.Must(tensor.View[float64](counts)) {
			p := math.Exp(float64(logits[class]-offset)) / total
			if math.Abs(count-draws*p) > 4*math.Sqrt(draws*p*(1-p)) {
				t.Errorf("class %d came %v times, for %v expected", class, count, draws*p)
			}
		}
	}, ops.WithSeed(3, 0))
}

func TestARowsDrawDoesNotDependOnTheReplicasOrOnTracing(t *testing.T) {
	t.Parallel()
	logits := kit.Must(tensor.Zeros(tensor.Float32, 3, 4, 50))
	draw := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return []ops.Handle{parallel.AllGather(s, ops.Categorical(s, in[0]))}
	}
	var first *tensor.Tensor
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Parallel(t, 4)} {
		for _, traced := range []bool{false, true} {
			kit.Run(t, d, func(s *ops.Scope) {
				var drawn ops.Handle
				if x := parallel.Shard(s, logits); traced {
					drawn = function.New("draw", draw).Call(s, x)[0]
				} else {
					drawn = draw(s, []ops.Handle{x})[0]
				}
				if first == nil {
					first = kit.Must(drawn.Read(t.Context()))
				}
				kit.Is(t, drawn, first)
			}, ops.WithSeed(5, 2))
		}
	}
}

func TestLogitsThatAreNoDistributionAreRefused(t *testing.T) {
	t.Parallel()
	d := kit.CPU(t, 0)
	for _, logits := range []any{
		[][]float64{{0, 1}, {math.Inf(-1), math.Inf(-1)}}, []float64{0, math.NaN()}, []float64{0, math.Inf(1)}, []float64{}, 1.0, []int{1, 2},
	} {
		err := kit.Try(t, d, func(s *ops.Scope) { ops.Categorical(s, ops.Const(s, logits)) }, ops.WithSeed(1, 0))
		kit.Error(t, err, tensor.InvalidArgument, "logits")
	}
}
