package tensor_test

import (
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/tensor"
)

func Example() {
	t, err := tensor.From([][]float32{{1, 2}, {3, 4}})
	if err != nil {
		panic(err)
	}
	fmt.Println(t, t.Shape(), t.DType())
	_, err = tensor.Values[int32](t)
	fmt.Println(errors.Is(err, tensor.InvalidArgument))
	// Output:
	// [[1, 2], [3, 4]] [2,2] float32
	// true
}
