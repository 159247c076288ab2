package collective_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func neighbours(c comm) (right, left int) {
	return (c.Rank() + 1) % c.Size(), (c.Rank() + c.Size() - 1) % c.Size()
}

func countFrom(first, length int) []int32 {
	values := make([]int32, length)
	for i := range values {
		values[i] = int32(first + i)
	}
	return values
}

func TestSendReceiveTurnsARingInPlaceOrNot(t *testing.T) {
	t.Parallel()
	const chunk = 1 << 18 // elements of one message
	onEachBackend(t, func(t *testing.T, run runner) {
		for _, size := range []int{1, 2, 5} {
			promptly(t, run, size, func(ctx context.Context, c comm) error {
				right, left := neighbours(c)
				for _, length := range kit.Size([]int{0, 3, chunk, 2*chunk + 1}, []int{0, chunk + 1}) {
					for _, shift := range []int{length, 0, min(length, 1)} {
						both := countFrom(c.Rank(), length+shift)
						dst, src := both[shift:], both[:length]
						kit.OK(t, collective.SendReceive(ctx, c, dst, src, right, left))
						kit.Equal(t, slices.Equal(dst, countFrom(left, length)), true)
					}
				}
				return nil
			})
		}
	})
}

func TestSendReceiveMeetsPlainCallsAndLeavesOtherMembersAlone(t *testing.T) {
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 5, func(ctx context.Context, c comm) (err error) {
			got := make([]int32, c.Rank())
			switch c.Rank() {
			case 0:
				err = collective.Send(ctx, c, countFrom(1, 1), 1)
			case 1:
				err = collective.SendReceive(ctx, c, got, countFrom(2, 2), 2, 0)
			case 2:
				err = errors.Join(
					collective.Start(c, func(c comm) error { return collective.SendReceive(ctx, c, got, nil, collective.Nobody, 1) }).Wait(),
					collective.SendReceive(ctx, c, nil, countFrom(3, 3), 3, collective.Nobody),
				)
			case 3:
				err = collective.Receive(ctx, c, got, 2)
			case 4:
				return collective.SendReceive(ctx, c, got, got, collective.Nobody, collective.Nobody)
			}
			kit.Equal(t, got, countFrom(c.Rank(), c.Rank()))
			return err
		})
	})
}

func TestNeighboursThatDisagreeAreToldTheLinesAndCanGoOn(t *testing.T) {
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 3, func(ctx context.Context, c comm) error {
			right, left := neighbours(c)
			dst := make([]int32, 300_000+c.Rank()/2)
			err := collective.SendReceive(ctx, c, dst, countFrom(1, 300_000), right, left)
			if c.Rank() == 0 {
				kit.OK(t, err)
			} else {
				kit.Error(t, err, tensor.InvalidArgument, "send (to 2) of int32[300000] at collective/send_receive_test.go", "receive (from 1) of int32[300001] at collective/send_receive_test.go")
			}
			kit.Equal(t, dst[0] == 0, c.Rank() == 2)
			return collective.SendReceive(ctx, c, dst[:1], dst[1:2], right, left)
		})
	})
}

func TestSendReceiveRefusesBeforeEitherHalfBegins(t *testing.T) {
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			other, one := 1-c.Rank(), []int32{0}
			if c.Rank() == 0 {
				kit.Error(t, collective.SendReceive(ctx, c, one, one, other, -1), tensor.InvalidArgument, "receive (from -1)")
				kit.Error(t, collective.SendReceive(ctx, c, one, one, 0, other), tensor.InvalidArgument, "send (to 0)")
				kit.Error(t, collective.SendReceive(ctx, c, one, nil, 0, 0), tensor.InvalidArgument, "sends itself 0 elements and receives 1")
				kit.Error(t, collective.SendReceive(ctx, nil, one, one, other, other), tensor.InvalidArgument, "needs a context and a member")
			}
			kit.OK(t, collective.SendReceive(ctx, c, one, []int32{7}, other, other))
			kit.Equal(t, one, []int32{7})
			kit.OK(t, collective.Barrier(ctx, c))
			both := collective.Start(c, func(c comm) error { return collective.SendReceive(ctx, c, one, one, other, other) })
			kit.Error(t, both.Wait(), tensor.InvalidArgument, "start each by itself")
			return nil
		})
	})
}

func TestSendReceiveEndsWithItsContextOrANeighbour(t *testing.T) {
	onEachBackend(t, func(t *testing.T, run runner) {
		kit.OK(t, run(t.Context(), 2, func(ctx context.Context, c comm) error {
			other, one := 1-c.Rank(), []int32{0}
			limited, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			if c.Rank() == 1 {
				time.Sleep(2 * time.Second)
				limited = ctx
			}
			kit.Error(t, collective.SendReceive(limited, c, one, one, other, other), tensor.DeadlineExceeded, "member 0 gave up")
			kit.OK(t, collective.SendReceive(ctx, c, one, one, other, other))
			if c.Rank() == 1 {
				kit.Error(t, collective.SendReceive(ctx, c, one, one, other, other), tensor.Aborted, "member 0 finished")
			}
			return nil
		}))
	})
}
