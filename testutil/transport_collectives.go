package testutil

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

type outcome struct {
	call   string
	values []float32
}

func checkCollectives(ctx context.Context, transports []collective.Transport) error {
	var outcomes [2][][]outcome
	member := func(run int) func(context.Context, *collective.Comm) error {
		outcomes[run] = make([][]outcome, len(transports))
		return func(ctx context.Context, c *collective.Comm) error {
			for _, length := range []int{0, 1, 1001, 300_001} {
				if err := everyCollective(ctx, c, length, &outcomes[run][c.Rank()]); err != nil {
					return err
				}
			}
			return nil
		}
	}
	if err := errors.Join(collective.RunOver(ctx, transports, member(0)), collective.Run(ctx, len(transports), member(1))); err != nil {
		return err
	}
	for rank, wanted := range outcomes[1] {
		for i, want := range wanted {
			if !slices.Equal(outcomes[0][rank][i].values, want.values) {
				return fmt.Errorf("member %d got another result from %s", rank, want.call)
			}
		}
	}
	return nil
}

func everyCollective(ctx context.Context, c *collective.Comm, length int, outcomes *[]outcome) error {
	random, last := rand.New(rand.NewPCG(uint64(c.Rank()), uint64(length))), c.Size()-1
	even := make([]float32, length)
	for i := range even {
		even[i] = float32(random.NormFloat64())
	}
	uneven := even[:length/(c.Rank()+1)]
	for _, call := range []struct {
		name string
		make func(own []float32) ([]float32, error)
	}{
		{"all-reduce", func(own []float32) ([]float32, error) {
			return own, collective.AllReduce(ctx, c, own, own, collective.Sum)
		}},
		{"reduce", func(own []float32) ([]float32, error) {
			return own, collective.Reduce(ctx, c, own, even, collective.Mean, last)
		}},
		{"reduce-scatter", func([]float32) ([]float32, error) { return collective.ReduceScatter(ctx, c, nil, even, collective.Max) }},
		{"broadcast", func(own []float32) ([]float32, error) { return own, collective.Broadcast(ctx, c, own, last) }},
		{"all-gather", func([]float32) ([]float32, error) { return collective.AllGather(ctx, c, nil, uneven) }},
		{"gather", func([]float32) ([]float32, error) { return collective.Gather(ctx, c, nil, uneven, last) }},
		{"scatter", func([]float32) ([]float32, error) { return collective.Scatter(ctx, c, nil, even, last) }},
		{"all-to-all", func([]float32) ([]float32, error) { return collective.AllToAll(ctx, c, nil, uneven) }},
		{"permute", func([]float32) ([]float32, error) {
			return collective.Permute(ctx, c, nil, uneven, collective.Shift(c.Size(), 1))
		}},
		{"barrier", func([]float32) ([]float32, error) { return nil, collective.Barrier(ctx, c) }},
		{"a subgroup, with a started send", func(own []float32) ([]float32, error) { return own, ringInSubgroup(ctx, c, own, even) }},
	} {
		values, err := call.make(slices.Clone(even))
		if err != nil {
			return fmt.Errorf("%s: %w", call.name, err)
		}
		progressed(ctx)
		*outcomes = append(*outcomes, outcome{fmt.Sprintf("%s of %d elements", call.name, length), values})
	}
	return nil
}

func ringInSubgroup(ctx context.Context, all *collective.Comm, dst, src []float32) error {
	c, err := collective.Split(ctx, all, all.Rank()%2, -all.Rank())
	defer c.Leave(nil)
	if err != nil || c.Size() == 1 {
		return err
	}
	sent := collective.Start(c, func(c *collective.Comm) error { return collective.Send(ctx, c, src, (c.Rank()+1)%c.Size()) })
	return errors.Join(collective.Receive(ctx, c, dst, (c.Rank()+c.Size()-1)%c.Size()), sent.Wait())
}

func checkFailures(ctx context.Context, transports []collective.Transport) error {
	planted, problems := errors.New("a planted failure"), make([]error, len(transports))
	expect := func(c *collective.Comm, code tensor.Code, err error) {
		if tensor.CodeOf(err) != code && problems[c.Rank()] == nil {
			problems[c.Rank()] = fmt.Errorf("member %d got %v, where %v was due", c.Rank(), err, code) //nolint:errorlint // it may be nil
		}
	}
	err := collective.RunOver(ctx, transports, func(ctx context.Context, c *collective.Comm) error {
		expect(c, tensor.InvalidArgument, collective.Broadcast(ctx, c, []bool{}, c.Rank()))
		if expect(c, 0, collective.Barrier(ctx, c)); c.Rank() == 1 {
			return planted
		}
		expect(c, tensor.Aborted, collective.Barrier(ctx, c))
		return nil
	})
	if errors.Is(err, planted) {
		err = nil
	}
	return errors.Join(append(problems, err)...)
}
