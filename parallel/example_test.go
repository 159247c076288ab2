package parallel_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func Example() {
	device, err := parallel.New(cpu.Devices(2))
	if err != nil {
		panic(err)
	}
	defer device.Close()
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		x := parallel.Shard(s, [][]float32{{0, 1}, {0, 2}, {3, 3}})
		fmt.Println(parallel.Rows(x), x.Type())
		return parallel.Mean(s, x, 0)
	}))
	// Output:
	// 3 float32<[2,2], [1,2]>
	// [1, 2] <nil>
}
