package collective_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func overTwoEnds(ctx context.Context, size int, m member, options ...collective.Option) error {
	return overEnds(ctx, testutil.MemoryTransports(min(size, 2)), size, m, options...)
}

// overUnevenEnds gives the ends 3, 1, 2 and 6 consecutive members, and so on, which cuts across the tree.
func overUnevenEnds(ctx context.Context, size int, m member, options ...collective.Option) error {
	var owners []int
	for end := 0; len(owners) < size; end++ {
		owners = append(owners, slices.Repeat([]int{end}, []int{3, 1, 2, 6}[end%4])...)
	}
	return overOwners(ctx, ccl.LatestVersion, testutil.MemoryTransports(owners[size-1]+1), owners[:size], m, options...)
}

func overVersion1(ctx context.Context, size int, m member, options ...collective.Option) error {
	return overOwners(ctx, 1, testutil.MemoryTransports(min(size, 3)), inTurn(size, 3), m, options...)
}

func overEnds(ctx context.Context, ends []collective.Transport, size int, m member, options ...collective.Option) error {
	return overOwners(ctx, ccl.LatestVersion, ends, inTurn(size, len(ends)), m, options...)
}

// inTurn deals the members out to the ends, so that neighbours are apart.
func inTurn(size, ends int) []int {
	owners := make([]int, size)
	for rank := range owners {
		owners[rank] = rank % ends
	}
	return owners
}

func overOwners(ctx context.Context, version int, ends []collective.Transport, owners []int, m member, options ...collective.Option) error {
	var groups []*collective.Group
	for _, end := range ends {
		g := kit.Must(ccl.ConnectGroup(ccl.Network{Transport: end, Version: version}, owners, ccl.Configure(options)))
		groups = append(groups, (*collective.Group)(g))
	}
	var comms []comm
	for rank, owner := range owners {
		comms = append(comms, groups[owner].Member(rank))
	}
	return collective.RunMembers(ctx, comms, m)
}

type tally struct {
	collective.Transport
	messages *atomic.Int64
}

func (t tally) Send(ctx context.Context, to int, header, payload []byte) error {
	t.messages.Add(1)
	return t.Transport.Send(ctx, to, header, payload)
}

func TestMembersThatShareEndsSendAFewMessagesEach(t *testing.T) {
	t.Parallel()
	const length = 20_000
	for name, call := range map[string]func(context.Context, comm, []float32) ([]float32, error){
		"all-reduce": func(ctx context.Context, c comm, x []float32) ([]float32, error) {
			return x, collective.AllReduce(ctx, c, x, x, collective.Sum)
		},
		"reduce-scatter": func(ctx context.Context, c comm, x []float32) ([]float32, error) {
			return collective.ReduceScatter(ctx, c, nil, x, collective.Sum)
		},
		"all-gather": func(ctx context.Context, c comm, x []float32) ([]float32, error) {
			return collective.AllGather(ctx, c, nil, x[:1])
		},
	} {
		for _, size := range []int{20, 200} {
			var messages atomic.Int64
			ends := testutil.MemoryTransports(2)
			kit.OK(t, overEnds(t.Context(), []collective.Transport{tally{ends[0], &messages}, tally{ends[1], &messages}}, size, func(ctx context.Context, c comm) error {
				_, err := call(ctx, c, make([]float32, length))
				return err
			}))
			if each := messages.Load() / int64(size); each > 6 {
				t.Errorf("the %s of %d members, and their leaving, took %d messages each", name, size, each)
			}
		}
	}
}

func TestATreeOfManyChunksAddsHalvesInFloat32(t *testing.T) {
	t.Parallel()
	const size, length = 17, 17 << 15
	kit.OK(t, overTwoEnds(t.Context(), size, func(ctx context.Context, c comm) error {
		values := make([]tensor.F16, length)
		for i := range values {
			values[i] = tensor.NewF16(float32(i%1021 + 2*c.Rank()))
		}
		err := collective.AllReduce(ctx, c, values, values, collective.Mean)
		for i := 0; err == nil && i < length; i++ {
			if got := values[i].Float32(); got != float32(i%1021+size-1) {
				err = fmt.Errorf("element %d is %v", i, got)
			}
		}
		return err
	}))
}

func TestEveryEndMustOwnAMember(t *testing.T) {
	t.Parallel()
	for _, owners := range [][]int{nil, {0, 0}, {0, 1, 2}, {-1, 0, 1}} {
		for _, end := range testutil.MemoryTransports(2) {
			_, err := ccl.ConnectGroup(ccl.Network{Transport: end}, owners, ccl.Configure([]collective.Option{}))
			kit.Error(t, err, tensor.InvalidArgument, "from 0 to 1")
		}
	}
}
