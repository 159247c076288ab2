package cuda_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/device/cuda"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func ExampleDevices() {
	devices, err := cuda.Devices(2) // or opencl.Devices(2), in place of cpu.Devices(2)
	if err != nil {
		log.Fatal(err)
	}
	device, err := parallel.New(devices)
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		return parallel.Sum(s, parallel.Shard(s, []float32{1, 2, 3}))
	}))
}
