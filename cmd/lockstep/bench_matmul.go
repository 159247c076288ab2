package main

import (
	"context"
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type matMulRow struct {
	Peer   string  `json:"peer"`
	M      int     `json:"m"`
	K      int     `json:"k"`
	N      int     `json:"n"`
	GFLOPS float64 `json:"gflops"`
}

func (r matMulRow) String() string {
	return fmt.Sprintf("matmul %dx%dx%d: %.1f GFLOP/s", r.M, r.K, r.N, r.GFLOPS)
}

func benchMatMul(cmd *cobra.Command, _ []string) error {
	for _, size := range [][3]int{{128, 784, 256}, {256, 256, 256}, {1024, 1024, 1024}} {
		row := matMulRow{Peer: "lockstep", M: size[0], K: size[1], N: size[2]}
		if err := ops.Run(cmd.Context(), cpu.New(0, cpu.WithThreads(1)), row.measure, ops.WithSeed(0, 0)); err != nil {
			return err
		}
		if err := printResult(cmd, row); err != nil {
			return err
		}
	}
	return nil
}

func (r *matMulRow) measure(s *ops.Scope) error {
	const rounds = 9
	a := ops.RandomNormal(s, ops.Fill(s, tensor.Float32, 0, r.M, r.K))
	b := ops.RandomNormal(s, ops.Fill(s, tensor.Float32, 0, r.K, r.N))
	repeats := max(2, 1e9/(r.M*r.K*r.N))
	var c ops.Handle
	elapsed, err := medianTime(rounds, func() error {
		for range repeats {
			c.Release()
			c = ops.MatMul(s, a, b) // a plain CPU device has computed it when this returns
		}
		return c.Err()
	})
	if err != nil {
		return err
	}
	r.GFLOPS = math.Round(20*float64(r.M*r.K*r.N)*float64(repeats)/float64(elapsed)) / 10
	return r.check(s.Context(), a, b, c)
}

// check recomputes one element in every row and column of c.
func (r *matMulRow) check(ctx context.Context, matrices ...ops.Handle) error {
	var values [3][]float32
	for i, h := range matrices {
		t, err := h.Read(ctx)
		if err == nil {
			values[i], err = tensor.View[float32](t)
		}
		if err != nil {
			return err
		}
	}
	a, b, c := values[0], values[1], values[2]
	for i := range max(r.M, r.N) {
		row, column, want := i%r.M, i%r.N, 0.0
		for k := range r.K {
			want += float64(a[row*r.K+k]) * float64(b[k*r.N+column])
		}
		if got := float64(c[row*r.N+column]); !(math.Abs(got-want) < 1e-3) {
			return fmt.Errorf("element [%d,%d] of the product is %v, not %v", row, column, got, want)
		}
	}
	return nil
}
