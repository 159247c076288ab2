package logging_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
)

func Example() {
	device := logging.New(cpu.New(0))
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		return ops.Sum(s, ops.Const(s, [][]float32{{1, 2}, {3, 4}}), 0)
	}))
	for _, entry := range device.Record() {
		fmt.Println(entry)
	}
	// Output:
	// [4, 6] <nil>
	// Upload(float32[2,2])
	// Sum{axes=[0]}(float32[2,2]) -> float32[2]
	// Download(float32[2])
}
