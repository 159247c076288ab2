package customdevice_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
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
