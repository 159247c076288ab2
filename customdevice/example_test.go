package customdevice_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func ExampleIntercept() {
	device := customdevice.Intercept(cpu.New(0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		fmt.Println(call.Name(), call.Bytes())
		return next(ctx, call)
	})
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		return ops.Sum(s, ops.Const(s, []float32{1, 2, 3}))
	}))
	// Output:
	// Upload 12
	// Sum 4
	// Download 4
	// Free 12
	// Free 4
	// Wait 0
	// 6 <nil>
}

// Each replica gets the sum of the parts up to its own.
func ExampleSite_Comm() {
	err := customdevice.Register(customdevice.OpDef{
		Name: "PrefixSum", Operands: 1, Collective: true,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(ctx context.Context, site customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			comm, commErr := site.Comm()
			own, ownErr := tensor.View[int64](in[0])
			sums, sumsErr := tensor.View[int64](out[0])
			if err := errors.Join(commErr, ownErr, sumsErr); err != nil {
				return err
			}
			all, err := collective.AllGather(ctx, comm, nil, own, collective.WithLabel(site.Signature))
			for i := 0; err == nil && i < (comm.Rank()+1)*len(own); i++ {
				sums[i%len(own)] += all[i]
			}
			return err
		},
	})
	if err != nil && !errors.Is(err, tensor.AlreadyExists) {
		panic(err)
	}
	device, err := parallel.New(cpu.Devices(3))
	if err != nil {
		panic(err)
	}
	defer device.Close()
	fmt.Println(ops.Eval(context.Background(), device, func(s *ops.Scope) ops.Handle {
		return parallel.AllGather(s, ops.Apply(s, "PrefixSum", nil, ops.Const(s, 5)))
	}))
	// Output: [5, 10, 15] <nil>
}
