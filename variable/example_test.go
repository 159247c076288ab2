package variable_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

func Example() {
	ctx, device := context.Background(), cpu.New(0)
	count, err := variable.New(ctx, device, "count", 0)
	if err != nil {
		panic(err)
	}
	for _, outcome := range []error{nil, errors.New("a step that fails changes nothing"), nil} {
		_ = ops.Run(ctx, device, func(s *ops.Scope) error {
			count.AssignAdd(s, ops.Const(s, 1))
			return outcome
		})
	}
	fmt.Println(ops.Eval(ctx, nil, count.Read))
	// Output: 2 <nil>
}
