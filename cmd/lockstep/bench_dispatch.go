package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

type dispatchRow struct {
	Peer    string `json:"peer"`
	NsPerOp int64  `json:"ns_per_op"`
}

func (r dispatchRow) String() string { return fmt.Sprintf("dispatch: %d ns/op", r.NsPerOp) }

// benchDispatch times whole steps, so starting one and releasing its handles count too.
func benchDispatch(cmd *cobra.Command, _ []string) error {
	const adds, rounds = 5000, 5
	device, err := parallel.New(cpu.Devices(2))
	if err != nil {
		return err
	}
	defer device.Close()
	elapsed, err := medianTime(rounds, func() error {
		total, err := ops.Eval(cmd.Context(), device, func(s *ops.Scope) ops.Handle {
			one := parallel.Pack[float32](s, 1, 1)
			x := one
			for range adds {
				previous := x
				if x = ops.Add(s, x, one); previous != one {
					previous.Release() // as Python's reference counts do for the peers
				}
			}
			return parallel.Unpack(s, x)[1]
		})
		if err == nil && !total.Equal(tensor.Scalar[float32](adds+1)) {
			err = fmt.Errorf("the chain of adds gave %v, not %d", total, adds+1)
		}
		return err
	})
	if err != nil {
		return err
	}
	return printResult(cmd, dispatchRow{"lockstep", elapsed.Nanoseconds() / adds})
}
