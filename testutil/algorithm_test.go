package testutil_test

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type algorithm = func(ctx context.Context, c comm, data []int64, root int) ([]int64, error)

var (
	fewSizes     = testutil.WithGroupSizes(1, 2, 3, 4, 5)
	shortLengths = testutil.WithLengths(0, 1, 4, 7)
)

func libraryAllReduce[T float32 | float64 | int32 | int64](ctx context.Context, c comm, data []T, _ int) ([]T, error) {
	return data, collective.AllReduce(ctx, c, data, data, collective.Sum)
}

var library = map[testutil.Definition]algorithm{
	testutil.AllReduce: libraryAllReduce[int64],
	testutil.Reduce: func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
		return data, collective.Reduce(ctx, c, data, data, collective.Sum, root)
	},
	testutil.ReduceScatter: func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
		return collective.ReduceScatter(ctx, c, data, data, collective.Sum)
	},
	testutil.Broadcast: func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
		return data, collective.Broadcast(ctx, c, data, root)
	},
	testutil.AllGather: func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
		return collective.AllGather(ctx, c, nil, data)
	},
	testutil.Gather: func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
		return collective.Gather(ctx, c, nil, data, root)
	},
	testutil.Scatter: func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
		return collective.Scatter(ctx, c, data, data, root)
	},
	testutil.AllToAll: func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
		return collective.AllToAll(ctx, c, data, data)
	},
}

// started makes an algorithm of one call in the background.
func started(plain algorithm) algorithm {
	return func(ctx context.Context, c comm, data []int64, root int) (result []int64, _ error) {
		err := collective.Start(c, func(c comm) (err error) {
			result, err = plain(ctx, c, data, root)
			return err
		}).Wait()
		return result, err
	}
}

func TestEachDefinitionAcceptsTheLibrarysCallAndNoOther(t *testing.T) {
	for definition := range library {
		for other, call := range library {
			// The others' results are ignored, so they may have the root's too.
			want := other == definition || definition == testutil.Reduce && other == testutil.AllReduce || definition == testutil.Gather && other == testutil.AllGather
			if err := testutil.CheckCollective(t, definition, call, testutil.WithGroupSizes(3), shortLengths); (err == nil) != want {
				t.Errorf("%v as %v: got %v", other, definition, err)
			}
		}
		kit.OK(t, testutil.CheckCollective(t, definition, started(library[definition]), fewSizes, shortLengths))
	}
}

func TestEachElementTypeCanBeChecked(t *testing.T) {
	kit.OK(t, testutil.CheckCollective(t, testutil.AllReduce, libraryAllReduce[float64], fewSizes, shortLengths))
	kit.OK(t, testutil.CheckCollective(t, testutil.AllReduce, libraryAllReduce[int32], fewSizes, shortLengths))
}

func treeBroadcast(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
	own := (c.Rank() - root + c.Size()) % c.Size()
	for reach := 1; reach < c.Size(); reach *= 2 {
		var err error
		switch {
		case own < reach && own+reach < c.Size():
			err = collective.Send(ctx, c, data, (own+reach+root)%c.Size())
		case own >= reach && own < 2*reach:
			err = collective.Receive(ctx, c, data, (own-reach+root)%c.Size())
		}
		if err != nil {
			return nil, err
		}
	}
	return data, nil
}

// doubling is an all-reduce only where the group's size is a power of two.
func doubling(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	incoming := make([]int64, len(data))
	for bit := 1; bit < c.Size(); bit *= 2 {
		partner := c.Rank() ^ bit
		if partner >= c.Size() {
			continue
		}
		if err := collective.SendReceive(ctx, c, incoming, data, partner, partner); err != nil {
			return nil, err
		}
		add(data, incoming)
	}
	return data, nil
}

// dissemination is one too, and elsewhere wraps around too far.
func dissemination(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	for round := range bits.Len(uint(c.Size() - 1)) {
		incoming, err := collective.Permute(ctx, c, nil, data, collective.Shift(c.Size(), 1<<round))
		if err != nil {
			return nil, err
		}
		add(data, incoming)
	}
	return data, nil
}

// ringAllGather puts what arrives in each step in the chunk that place chooses.
func ringAllGather(place func(c comm, step int) int) algorithm {
	return func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
		all := make([]int64, len(data)*c.Size())
		copy(chunk(c, all, place(c, 0)), data)
		next, previous := neighbours(c)
		for step := 1; step < c.Size(); step++ {
			if err := collective.SendReceive(ctx, c, chunk(c, all, place(c, step)), chunk(c, all, place(c, step-1)), next, previous); err != nil {
				return nil, err
			}
		}
		return all, nil
	}
}

// reduceAsTheyCome learns of its started receives through a channel, before it waits for them.
func reduceAsTheyCome(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
	if c.Rank() != root {
		return nil, collective.Send(ctx, c, data, root)
	}
	arrived := make(chan []int64, c.Size())
	var receives []*collective.Pending
	for from := range c.Size() {
		if from == root {
			continue
		}
		receives = append(receives, collective.Start(c, func(c comm) error {
			incoming := make([]int64, len(data))
			defer func() { arrived <- incoming }()
			return collective.Receive(ctx, c, incoming, from)
		}))
	}
	for range receives {
		add(data, <-arrived)
	}
	return data, waitAll(receives...)
}

func waitAll(calls ...*collective.Pending) (err error) {
	for _, call := range calls {
		err = errors.Join(err, call.Wait())
	}
	return err
}

// queuedAllReduce relies on a group's started calls running in order.
func queuedAllReduce(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	reducing := collective.Start(c, func(c comm) error { return collective.Reduce(ctx, c, data, data, collective.Sum, 0) })
	spreading := collective.Start(c, func(c comm) error { return collective.Broadcast(ctx, c, data, 0) })
	return data, waitAll(reducing, spreading)
}

// overlappedAllReduce reads the buffer of a started send, and adds inside the function of a started receive.
func overlappedAllReduce(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	sum := make([]int64, len(data))
	for by := 1; by < c.Size(); by++ {
		sending := collective.Start(c, func(c comm) error { return collective.Send(ctx, c, data, (c.Rank()+by)%c.Size()) })
		incoming := slices.Clone(data)
		receiving := collective.Start(c, func(c comm) error {
			defer add(sum, incoming)
			return collective.Receive(ctx, c, incoming, (c.Rank()+c.Size()-by)%c.Size())
		})
		if err := waitAll(sending, receiving); err != nil {
			return nil, err
		}
	}
	add(sum, data)
	return sum, nil
}

// twoLevelAllReduce sums within pairs, and then across them. It needs an even size.
func twoLevelAllReduce(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	for _, colour := range []int{c.Rank() / 2, c.Rank() % 2} {
		sub, err := collective.Split(ctx, c, colour, 0)
		if err != nil {
			return nil, err
		}
		if data, err = overlappedAllReduce(ctx, sub, data, 0); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// retryingAllReduce tries again if any member's call failed.
func retryingAllReduce(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
	for {
		total, failed := make([]int64, len(data)), int64(0)
		if collective.AllReduce(ctx, c, total, data, collective.Sum) != nil {
			failed = 1
		}
		failures, err := sum(ctx, c, failed)
		if err != nil || failures == 0 {
			return total, err
		}
	}
}

func TestSoundAlgorithmsPass(t *testing.T) {
	for name, test := range map[string]struct {
		definition testutil.Definition
		algorithm  algorithm
		sizes      testutil.CollectiveOption
	}{
		"a tree":                   {testutil.Broadcast, treeBroadcast, fewSizes},
		"recursive doubling":       {testutil.AllReduce, doubling, testutil.WithGroupSizes(1, 2, 8)},
		"dissemination":            {testutil.AllReduce, dissemination, testutil.WithGroupSizes(1, 2, 8)},
		"a ring":                   {testutil.AllGather, ringAllGather(func(c comm, step int) int { return c.Rank() - step }), fewSizes},
		"news through a channel":   {testutil.Reduce, reduceAsTheyCome, fewSizes},
		"queued calls":             {testutil.AllReduce, queuedAllReduce, fewSizes},
		"work in started function": {testutil.AllReduce, overlappedAllReduce, fewSizes},
		"subgroups":                {testutil.AllReduce, twoLevelAllReduce, testutil.WithGroupSizes(2, 6)},
		"a second try":             {testutil.AllReduce, retryingAllReduce, fewSizes},
	} {
		t.Run(name, func(t *testing.T) {
			kit.OK(t, testutil.CheckCollective(t, test.definition, test.algorithm, test.sizes, shortLengths))
		})
	}
}

func TestBrokenAlgorithmsAreExplained(t *testing.T) {
	for name, test := range map[string]struct {
		definition testutil.Definition
		algorithm  algorithm
		says       []string
	}{
		"a tree that is always rooted at 0": {testutil.Broadcast, func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
			return treeBroadcast(ctx, c, data, 0)
		}, []string{"member 1 never sends it", "element 0 of member 0's input is there and should not be", "WithRoots(1)"}},
		"recursive doubling": {testutil.AllReduce, doubling, []string{"group of 3", "member 2's contribution (its element 0) is missing", "gets as far as member 0"}},
		"dissemination":      {testutil.AllReduce, dissemination, []string{"group of 3", "counted twice", "its own input and its permute"}},
		"a ring that turns the wrong way": {
			testutil.AllGather, ringAllGather(func(c comm, step int) int { return c.Rank() + step }),
			[]string{"group of 3", "but puts it in element 2", "element 0 of member 2's input is there"},
		},
		"larger parts last": {testutil.Scatter, func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
			err := collective.Broadcast(ctx, c, data, root)
			return data[len(data)*c.Rank()/c.Size() : len(data)*(c.Rank()+1)/c.Size()], err
		}, []string{"member 0's result has length 0, want 1"}},
		"a sum that is summed again": {testutil.AllReduce, func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
			if _, err := libraryAllReduce(ctx, c, data, 0); err != nil {
				return nil, err
			}
			if _, err := libraryAllReduce(ctx, c, data, 0); err != nil {
				return nil, err
			}
			return treeBroadcast(ctx, c, data, 0)
		}, []string{"counted twice: it is first doubled in the send (to 1)", "by member 0, which has it from its own input and its all-reduce"}},
		"a maximum": {testutil.AllReduce, func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
			return data, collective.AllReduce(ctx, c, data, data, collective.Max)
		}, []string{"something other than an exact sum"}},
		"a sum that begins at 1": {testutil.AllReduce, func(_ context.Context, _ comm, data []int64, _ int) ([]int64, error) {
			add(data, slices.Repeat([]int64{1}, len(data)))
			return data, nil
		}, []string{"even if all inputs are 0"}},
		"a limit on the length": {testutil.AllReduce, func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
			_, err := libraryAllReduce(ctx, c, data[:min(len(data), 1000)], 0)
			return data, err
		}, []string{"element 1000", "member 1 never sends it"}},
		"no Wait": {testutil.AllReduce, func(ctx context.Context, c comm, data []int64, _ int) ([]int64, error) {
			collective.Start(c, func(c comm) error { return collective.AllReduce(ctx, c, data, data, collective.Sum) })
			return data, nil
		}, []string{"returned without waiting for its started all-reduce"}},
		"one buffer for two receives": {testutil.Reduce, func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
			if c.Rank() != root {
				return nil, collective.Send(ctx, c, data, root)
			}
			incoming := make([]int64, len(data))
			var receives []*collective.Pending
			for by := 1; by < c.Size(); by++ {
				receives = append(receives, collective.Start(c, func(c comm) error { return collective.Receive(ctx, c, incoming, (root+by)%c.Size()) }))
			}
			for _, receiving := range receives {
				if err := receiving.Wait(); err != nil {
					return nil, err
				}
				add(data, incoming)
			}
			return data, nil
		}, []string{"group of 3", "wrote to the output of its started receive (from 2)"}},
		"a collective that one member skips": {testutil.Broadcast, func(ctx context.Context, c comm, data []int64, root int) ([]int64, error) {
			if c.Rank() == root {
				return data, nil
			}
			return data, collective.Broadcast(ctx, c, data, root)
		}, []string{"member 1 was waiting in its broadcast", "member 0 made no call"}},
	} {
		t.Run(name, func(t *testing.T) {
			err := testutil.CheckCollective(t, test.definition, test.algorithm)
			t.Log(err)
			mentions(t, err, test.says...)
		})
	}
}

func TestTheCollectiveCheckRefusesBadArguments(t *testing.T) {
	for _, test := range []struct {
		definition testutil.Definition
		option     testutil.CollectiveOption
		says       string
	}{
		{0, nil, "Definition(0) is not a definition"},
		{testutil.Broadcast, testutil.WithGroupSizes(), "give at least one"},
		{testutil.Broadcast, testutil.WithGroupSizes(2, 0), "each from 1 to 1024"},
		{testutil.Broadcast, testutil.WithGroupSizes(1025), "each from 1 to 1024"},
		{testutil.Broadcast, testutil.WithLengths(), "the lengths are []"},
		{testutil.Broadcast, testutil.WithLengths(-1), "the lengths are [-1]"},
		{testutil.Broadcast, testutil.WithLengths(1 << 30), "the lengths are"},
		{testutil.Broadcast, testutil.WithRoots(17), "each from 0 to 16"},
		{testutil.AllReduce, testutil.WithRoots(0), "all-reduce has no root"},
	} {
		kit.Error(t, testutil.CheckCollective(t, test.definition, treeBroadcast, test.option), tensor.InvalidArgument, test.says)
	}
	kit.Error(t, testutil.CheckCollective[int32](t, testutil.AllReduce, nil), tensor.InvalidArgument, "needs a test and an algorithm")
}

func TestASampleOfCrashesReachesEachLineAndKeepsItsSeeds(t *testing.T) {
	var runs atomic.Int64
	program := func(swallows bool) func(context.Context, comm) (int64, error) {
		return func(ctx context.Context, c comm) (int64, error) {
			runs.Add(1)
			for range 20 {
				if err := collective.Barrier(ctx, c); err != nil {
					return 0, err
				}
			}
			total, err := sum(ctx, c, 1)
			if swallows {
				err = nil
			}
			return total, err
		}
	}
	for crashes, want := range map[int]int64{-1: 0, 0: 0, 5: 5, 1000: 3 * 21} {
		runs.Store(0)
		kit.OK(t, testutil.CheckSchedules(t, 3, program(false), testutil.WithSchedules(1), testutil.WithCrashPoints(crashes)))
		kit.Equal(t, runs.Load(), 3*(1+want))
	}
	// The crash point is 1 + 20*3 + rank, and the delays count the schedules before it.
	mentions(t, testutil.CheckSchedules(t, 3, program(true)), "member 0 failing in its call 21", fmt.Sprintf("WithOnlySchedule(%d)", 61000+49+20))
	mentions(t, testutil.CheckSchedules(t, 3, program(true), testutil.WithCrashPoints(2)), "member 2 failing in its call 21", fmt.Sprintf("WithOnlySchedule(%d)", 63000+49+62))
}
