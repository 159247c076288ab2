package dataset_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/dataset"
)

func Example() {
	table, err := dataset.NewTable([]any{[][]float32{{1, 2}, {3, 4}, {5, 6}}, []int{0, 1, 0}}, 2)
	if err != nil {
		panic(err)
	}
	for batch, err := range table.Epoch(context.Background(), dataset.Cursor{}) {
		fmt.Println(batch.Fields, err)
	}
	// Output:
	// [[[1, 2], [3, 4]] [0, 1]] <nil>
	// [[[5, 6]] [0]] <nil>
}
