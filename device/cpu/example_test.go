package cpu_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func Example() {
	device := cpu.New(0, cpu.WithMemoryLimit(1<<20))
	_, err := ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle { return ops.Iota(s, 1<<20) })
	fmt.Println(device.Name(), tensor.CodeOf(err))
	// Output: /job:localhost/replica:0/task:0/device:CPU:0 ResourceExhausted
}
