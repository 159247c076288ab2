package tensorflow_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/tensorflow"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// This needs libtensorflow.
func Example() {
	devices, err := tensorflow.Open(tensorflow.WithCPUs(2))
	if err != nil {
		panic(err)
	}
	device, err := parallel.New(devices)
	if err != nil {
		panic(err)
	}
	defer device.Close()
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		return parallel.Sum(s, ops.Exp(s, parallel.Shard(s, []float32{0, 0, 0})))
	}))
}
