package plugin_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/plugin"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// This needs the sample plug-in to have been compiled.
func Example() {
	devices, err := plugin.Open("sample.so")
	if err != nil {
		panic(err)
	}
	device, err := parallel.New(devices)
	if err != nil {
		panic(err)
	}
	defer device.Close()
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		x := parallel.Shard(s, []float32{1, 2, 3})
		return parallel.Sum(s, ops.Mul(s, x, x))
	}))
}
