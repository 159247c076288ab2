package ops_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/ops"
)

func Example() {
	fmt.Println(ops.Eval(context.Background(), cpu.New(0), func(s *ops.Scope) ops.Handle {
		m := ops.Const(s, [][]float32{{1, 2}, {3, 4}})
		return ops.MatMul(s, m, m)
	}))
	// Output: [[7, 10], [15, 22]] <nil>
}

func ExampleScope_Keep() {
	ctx := context.Background()
	var kept ops.Handle
	err := ops.Run(ctx, cpu.New(0), func(s *ops.Scope) error {
		kept = s.Keep(ops.Iota(s, 3))
		return nil
	})
	if err != nil {
		panic(err)
	}
	defer kept.Release()
	fmt.Println(kept.Read(ctx))
	// Output: [0, 1, 2] <nil>
}
