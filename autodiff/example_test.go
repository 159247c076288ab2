package autodiff_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
)

func Example() {
	fmt.Println(ops.Eval(context.Background(), cpu.New(0), func(s *ops.Scope) ops.Handle {
		x := ops.Const(s, float32(3))
		tape := autodiff.Record(s)
		return tape.Gradient(ops.MulAdd(s, x, x, x), x)
	}))
	// Output: 7 <nil>
}

func ExampleRecompute() {
	err := ops.Run(context.Background(), cpu.New(0), func(s *ops.Scope) error {
		tape, x := autodiff.Record(s), ops.Const(s, 3.0)
		y := autodiff.Recompute(s, func(s *ops.Scope) []ops.Handle {
			return []ops.Handle{ops.Mul(s, x, ops.Mul(s, x, x))}
		})
		fmt.Println(tape.Gradient(y[0], x).Read(s.Context()))
		return nil
	})
	fmt.Println(err)
	// Output:
	// 27 <nil>
	// <nil>
}
