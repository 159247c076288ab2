package collective_test

import (
	"context"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// swapped has member 1 make two calls that look alike in the other order.
func swapped(ctx context.Context, c comm, options ...collective.CallOption) error {
	small, large := []int32{1}, []int32{100}
	calls := []func() error{
		func() error { return collective.AllReduce(ctx, c, small, small, collective.Sum, options...) },
		func() error { return collective.AllReduce(ctx, c, large, large, collective.Sum, options...) },
	}
	return calls[c.Rank()]()
}

func TestWithSameLineTellsCallsThatLookAlikeApart(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		kit.OK(t, run(t.Context(), 2, func(ctx context.Context, c comm) error { return swapped(ctx, c) }))
		kit.OK(t, run(t.Context(), 2, func(ctx context.Context, c comm) error {
			kit.Error(t, swapped(ctx, c), tensor.InvalidArgument, "line_test.go:16", "line_test.go:17", "WithSameLine")
			kit.Equal(t, swapped(ctx, c, collective.WithLabel("meant")), nil)
			kit.Equal(t, collective.Barrier(ctx, c), nil)
			if c.Rank() == 0 {
				return collective.Send(ctx, c, []int32{1}, 1)
			}
			return collective.Receive(ctx, c, []int32{0}, 0)
		}, collective.WithSameLine()))
	})
}
