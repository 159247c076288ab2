package collective_test

import (
	"context"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestAnOutputPastUlimitFailsItsCall(t *testing.T) {
	t.Parallel()
	kit.UnderUlimits(t, 300*kit.MiB, func(t *testing.T) {
		part := make([]uint8, 40*kit.MiB)
		err := collective.Run(t.Context(), 16, func(ctx context.Context, c *collective.Comm) error {
			_, err := collective.AllGather(ctx, c, nil, part)
			return err
		})
		kit.Error(t, err, tensor.ResourceExhausted)
	})
}
