package tcp_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/collective/tcp"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// Start this with torchrun --no-python, with srun, or alone. Each rank holds two replicas.
func Example() {
	ctx := context.Background()
	transport, err := tcp.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	device, err := parallel.Join(ctx, transport, cpu.Devices(2))
	if err != nil {
		log.Fatal(err)
	}
	sum, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle { return parallel.Sum(s, parallel.DeviceIndex(s)) })
	if err := errors.Join(err, device.Close()); err != nil {
		log.Fatal(err)
	}
	if transport.Rank() == 0 {
		fmt.Println(sum)
	}
}
