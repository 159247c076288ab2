package collective_test

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/collective"
)

func Example() {
	gradients := [][]float32{{1, 2}, {3, 4}, {5, 6}}
	err := collective.Run(context.Background(), 3, func(ctx context.Context, c *collective.Comm) error {
		own := gradients[c.Rank()]
		return collective.AllReduce(ctx, c, own, own, collective.Sum)
	})
	fmt.Println(gradients, err)
	// Output: [[9 12] [9 12] [9 12]] <nil>
}
