package cpu_test

import (
	"testing"
	"time"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A product of one row can be no faster than reading the weight. The finite check does only that, on the same cores.
func BenchmarkOneRow(b *testing.B) {
	const size, repeats = 4096, 20
	d := kit.CPU(b, 0)
	var row, weight ops.Handle
	kit.Run(b, d, func(s *ops.Scope) {
		row = s.Keep(ops.RandomUniform(s, ops.Fill(s, tensor.Float32, 0, 1, size)))
		weight = s.Keep(ops.RandomUniform(s, ops.Fill(s, tensor.Float32, 0, size, size)))
	}, ops.WithSeed(0, 0))
	defer row.Release()
	defer weight.Release()
	turn := func(op func(*ops.Scope)) func() float64 {
		return func() float64 {
			start := time.Now()
			for range repeats {
				kit.Run(b, d, op)
			}
			return 1 / time.Since(start).Seconds()
		}
	}
	ratios := kit.Ratios(b,
		turn(func(s *ops.Scope) { ops.AllFinite(s, weight) }),
		turn(func(s *ops.Scope) { ops.MatMul(s, row, weight, ops.TransposeB) }),
		turn(func(s *ops.Scope) { ops.MatMul(s, row, weight) }))
	b.ReportMetric(ratios[1], "transposed/reading")
	b.ReportMetric(ratios[2], "plain/reading")
}
