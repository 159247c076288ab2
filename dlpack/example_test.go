package dlpack_test

import (
	"fmt"

	"github.com/lockstep/lockstep/dlpack"
	"github.com/lockstep/lockstep/tensor"
)

func Example() {
	ours, _ := tensor.New([]float32{1, 2, 3, 4}, 2, 2)
	managed, err := dlpack.Export[dlpack.Versioned](ours) // for C, as unsafe.Pointer(managed)
	if err != nil {
		panic(err)
	}
	theirs, release, err := dlpack.Import(managed) // from C, as (*dlpack.Versioned)(pointer)
	if err != nil {
		panic(err)
	}
	defer release()
	fmt.Println(theirs)
	// Output: [[1, 2], [3, 4]]
}
