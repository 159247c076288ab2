package collective_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func reduced[T tensor.Element](t *testing.T, reduction collective.Reduction, length int, want T, values ...T) {
	t.Helper()
	kit.OK(t, collective.Run(t.Context(), len(values), func(ctx context.Context, c *collective.Comm) error {
		data := slices.Repeat(values[c.Rank():][:1], length)
		err := collective.AllReduce(ctx, c, data, data, reduction)
		kit.Equal(t, slices.Compact(data), []T{want})
		return err
	}))
}

func TestAllReduceCombinesEveryMembersValues(t *testing.T) {
	for _, length := range []int{1, 10_001} {
		reduced[float32](t, collective.Sum, length, 3, 1, 2)
		reduced[float32](t, collective.Sum, length, 2, -1.5, 3.5)
		reduced[float32](t, collective.Product, length, 63, 7, 9)
		reduced[float32](t, collective.Min, length, 7, 7, 9)
		reduced[float32](t, collective.Max, length, 9, 7, 9)
		reduced[float32](t, collective.Mean, length, 8, 7, 9)
		reduced[float32](t, collective.Sum, length, 1, 16777216, 1, 1, -16777216)
		reduced[float32](t, collective.Sum, length, 1, 16777216, 1, -16777216, 1)
		reduced(t, collective.Sum, length, tensor.NewBF16(258), tensor.NewBF16(256), tensor.NewBF16(1), tensor.NewBF16(1))
	}
}

func TestAMismatchFailsEveryoneAndTheNextCallWorks(t *testing.T) {
	kit.OK(t, collective.Run(t.Context(), 3, func(ctx context.Context, c *collective.Comm) error {
		data := []int32{int32(c.Rank())}
		err := collective.Broadcast(ctx, c, data, c.Rank()/2)
		kit.Error(t, err, tensor.InvalidArgument, "members 0-1 asked for broadcast (root 0)", "member 2 asked for broadcast (root 1)", "collective_test.go")
		kit.Equal(t, data, []int32{int32(c.Rank())})
		err = collective.Broadcast(ctx, c, data, 2)
		kit.Equal(t, data, []int32{2})
		return err
	}))
}

func TestNoCallWaitsForever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause := errors.New("broken")
		wait := func(want error, words string, absent func() error) error {
			return collective.Run(t.Context(), 2, func(ctx context.Context, c *collective.Comm) error {
				if c.Rank() == 1 {
					return absent()
				}
				kit.Error(t, collective.Broadcast(ctx, c, []bool{}, 0), want, words)
				return nil
			})
		}
		kit.OK(t, wait(tensor.Aborted, "member 1 finished", func() error { return nil }))
		kit.Error(t, wait(cause, "member 1 failed", func() error { panic(cause) }), cause)
		kit.OK(t, wait(tensor.DeadlineExceeded, "without member 1", func() error { time.Sleep(time.Hour); return nil }))
	})
}
