package function_test

import (
	"context"
	"fmt"
	"regexp"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/ops"
)

func ExampleFunction_Graph() {
	f := function.New("norm", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		x := args[0]
		ops.Exp(s, x) // never used
		half := ops.Div(s, ops.Scalar(s, x, 1), ops.Scalar(s, x, 2))
		return []ops.Handle{ops.Mul(s, half, ops.Add(s, ops.Mul(s, x, x), ops.Mul(s, x, x)))}
	})
	err := ops.Run(context.Background(), cpu.New(0), func(s *ops.Scope) error {
		x := ops.Const(s, []float32{3, 4})
		fmt.Println(f.Call(s, x)[0].Read(s.Context()))
		graph, err := f.Graph(s, x)
		fmt.Println(regexp.MustCompile(" //.*").ReplaceAllString(fmt.Sprint(graph), ""))
		return err
	})
	fmt.Println(err)
	// Output:
	// [9, 16] <nil>
	// graph "norm"(%0 float32[2]) {
	// 	%1 float32[] = Const{value=0.5}()
	// 	%2 float32[2] = Mul(%0, %0)
	// 	%3 float32[2] = Add(%2, %2)
	// 	%4 float32[2] = Mul(%1, %3)
	// 	return %4
	// }
	// <nil>
}

func Example() {
	f := function.New("sums", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		return []ops.Handle{ops.Add(s, args[0], args[1]), ops.Add(s, args[1], args[1])}
	})
	err := ops.Run(context.Background(), cpu.New(0), func(s *ops.Scope) error {
		fmt.Println(f.Call(s, ops.Const(s, 2), ops.Const(s, 3))[0].Read(s.Context()))
		return nil
	})
	if err != nil {
		panic(err)
	}
	// Output: 5 <nil>
}
