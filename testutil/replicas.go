package testutil

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// replicaTolerances allow for sums in another order.
var replicaTolerances = map[tensor.DType]float64{tensor.Float16: 1e-2, tensor.BFloat16: 5e-2, tensor.Float32: 1e-4, tensor.Float64: 1e-11}

// CheckReplicas checks that f gives the same values and gradients on the device's replicas as on one CPU device, to
// rounding, and returns an error that shows the first element where they differ. The inputs are data as [ops.Const]
// takes it, or [Sharded]. A per-device result is joined along axis 0. Choose sizes that leave some shards uneven or
// empty: that is where a mean of means shows.
func CheckReplicas(ctx context.Context, device customdevice.Device, f func(s *ops.Scope, inputs []ops.Handle) ops.Handle, inputs ...any) error {
	p, err := newProgram(f, inputs)
	if err != nil {
		return err
	}
	one := cpu.New(0)
	check := func(what string, body func(*ops.Scope) ops.Handle) (tensor.DType, error) {
		want, err := evalSeeded(ctx, one, body)
		if err != nil {
			return 0, fmt.Errorf("%s, on one device: %w", what, err)
		}
		got, err := evalSeeded(ctx, device, body)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", what, err)
		}
		if diff := difference(got, want, replicaTolerances[want.DType()]); diff != "" {
			return 0, fmt.Errorf("%s on %d replicas differs from that on one: %s", what, customdevice.Replicas(device), diff)
		}
		return want.DType(), nil
	}
	result, err := check("the result", p.value)
	for i := 0; err == nil && i < len(p.inputs); i++ {
		if hasGradient(result) && hasGradient(p.inputs[i].DType()) {
			_, err = check(fmt.Sprint("the gradient of input ", i), p.gradient(i))
		}
	}
	return err
}

func hasGradient(dtype tensor.DType) bool { return dtype == tensor.Float32 || dtype == tensor.Float64 }
