package ccl_test

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// Package collective tests all that users can reach. These tests are for the rest.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConfigureAppliesThePublicOptions(t *testing.T) {
	t.Parallel()
	kit.Equal(t, ccl.Configure([]collective.Option{}).Timeout(), 10*time.Minute)
	kit.Equal(t, ccl.Configure([]collective.Option{nil, collective.WithTimeout(time.Second)}).Timeout(), time.Second)
}

func TestExpandedMembersAreRankedByProcess(t *testing.T) {
	t.Parallel()
	kit.OK(t, collective.RunOver(t.Context(), testutil.MemoryTransports(2), func(ctx context.Context, c *collective.Comm) error {
		members, err := (*ccl.Comm)(c).Expand(ctx, 1+c.Rank())
		if err != nil {
			return err
		}
		group := (*collective.Group)(ccl.GroupOf(members...))
		kit.Equal(t, group.Member(1-c.Rank()), nil)
		var running errgroup.Group
		for i := range members {
			running.Go(func() error {
				member := group.Member(c.Rank() + i)
				defer member.Leave(nil)
				processes, err := collective.AllGather(ctx, member, nil, []int32{int32(c.Rank())})
				kit.Equal(t, processes, []int32{0, 1, 1})
				return err
			})
		}
		_, err = (*ccl.Comm)(c).Expand(ctx, 1)
		kit.Error(t, err, tensor.InvalidArgument, "only once")
		return running.Wait()
	}))
}

func TestADuplicatesCallsNeverMeetTheOriginals(t *testing.T) {
	t.Parallel()
	kit.Error(t, collective.Run(t.Context(), 2, func(ctx context.Context, c *collective.Comm) error {
		duplicate := (*collective.Comm)((*ccl.Comm)(c).Duplicate(1))
		kit.OK(t, collective.Barrier(ctx, duplicate))
		return collective.Barrier(ctx, []*collective.Comm{c, duplicate}[c.Rank()])
	}), tensor.FailedPrecondition, "deadlock")
}

// A keeper holds on to every buffer that it is given, as the public contract allows.
type keeper struct {
	collective.Transport
	buffers *sync.Map
}

func (k keeper) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	k.buffers.Store(&buffer[0], true)
	return k.Transport.Receive(ctx, buffer)
}

func TestTheBufferOfAUsersTransportIsNeverReused(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // a pool keeps apart what each core gives it
	const groups = 30
	var buffers sync.Map
	for range groups {
		kit.Must(collective.Connect(keeper{testutil.MemoryTransports(1)[0], &buffers})).Leave(nil)
	}
	distinct := 0
	for range buffers.Range {
		distinct++
	}
	kit.Equal(t, distinct, groups)
}
