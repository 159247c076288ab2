// Quota wraps a device to limit its memory. The wrapper is in quota.go.
package main

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func main() {
	device := withQuota(cpu.New(0), 1000)
	for _, length := range []int{100, 200, 100} {
		_, err := ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
			return ops.Neg(s, ops.Fill(s, tensor.Float32, 1, length))
		})
		fmt.Printf("two vectors of %d floats: %v\n", length, err)
	}
}
