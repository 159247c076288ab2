package remote_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func Example() {
	ctx := context.Background()
	worker, err := remote.Listen("127.0.0.1:0", cpu.Devices(2)) // usually on another machine
	if err != nil {
		panic(err)
	}
	defer worker.Close()

	cluster, err := remote.Connect(ctx, remote.Jobs{"worker": {worker.Address()}})
	if err != nil {
		panic(err)
	}
	defer cluster.Close()
	device, err := parallel.New(cluster.Replicas(4))
	if err != nil {
		panic(err)
	}
	defer device.Close()

	fmt.Println(ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle { return parallel.Sum(s, parallel.DeviceIndex(s)) }))
	// Output: 6 <nil>
}
