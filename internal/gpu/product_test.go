package gpu_test

import (
	"fmt"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cuda"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
)

func BenchmarkProduct(b *testing.B) {
	cublas := func(precision cuda.Precision) func() (customdevice.Device, error) {
		return func() (customdevice.Device, error) { return cuda.New(0, cuda.WithCuBLAS(precision)) }
	}
	for name, open := range map[string]func() (customdevice.Device, error){
		"own": openDevice, "float32": cublas(cuda.Float32), "tf32": cublas(cuda.TF32),
	} {
		for _, side := range []int{512, 4096} {
			b.Run(fmt.Sprint(name, "/", side), func(b *testing.B) { timeProducts(b, opened(b)(open()), side) })
		}
	}
}

func timeProducts(b *testing.B, d customdevice.Device, side int) {
	kit.Run(b, d, func(s *ops.Scope) {
		x := ops.RandomNormal(s, zeros(s, side, side))
		multiply := func(times int) {
			for range times {
				ops.MatMul(s, x, x).Release()
			}
			kit.Must(ops.Iota(s, 1).Read(b.Context())) // which waits for them
		}
		multiply(3)
		b.ResetTimer()
		multiply(b.N)
		b.StopTimer()
	}, ops.WithSeed(1, 2))
	b.ReportMetric(2*float64(side*side*side*b.N)/float64(b.Elapsed().Nanoseconds()), "GFLOP/s")
}
