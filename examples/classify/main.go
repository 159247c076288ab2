// Classify trains a linear classifier on four devices. No collective is written, and none can be forgotten.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/variable"
)

func main() {
	ctx, points, labels := context.Background(), [][]float32{{2, 1}, {3, 0}, {-1, 2}, {0, 3}, {1, -1}}, []int{0, 0, 1, 1, 0}
	device, err := parallel.New(cpu.Devices(4))
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	w, err := variable.New(ctx, device, "w", [2][2]float32{}) // mirrored on all four
	for step := 0; step < 100 && err == nil; step++ {
		err = ops.Run(ctx, device, func(s *ops.Scope) error {
			x, y := parallel.Shard(s, points), parallel.Shard(s, labels)
			tape := autodiff.Record(s)
			loss := parallel.Mean(s, ops.CrossEntropy(s, ops.MatMul(s, x, w.Read(s)), y))
			w.AssignSub(s, ops.Scale(s, tape.Gradient(loss, w), 0.1))
			return nil
		})
	}
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
		return ops.ArgMax(s, ops.MatMul(s, ops.Const(s, points), w.Read(s)), 1)
	}))
}
