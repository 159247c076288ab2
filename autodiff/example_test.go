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
