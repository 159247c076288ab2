package mpi_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/collective/mpi"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// Start this with mpirun. Each rank holds two replicas.
func Example() {
	ctx := context.Background()
	job, err := mpi.Init()
	if err != nil {
		log.Fatal(err)
	}
	device, err := parallel.Join(ctx, job.Transport(), cpu.Devices(2))
	if err != nil {
		log.Fatal(err)
	}
	sum, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle { return parallel.Sum(s, parallel.DeviceIndex(s)) })
	if err := errors.Join(err, device.Close(), job.Finalize(ctx)); err != nil {
		log.Fatal(err)
	}
	if job.Rank() == 0 {
		fmt.Println(sum)
	}
}
