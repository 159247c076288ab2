package topk

import (
	"context"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func gradientOf(rank int) []float32 {
	return [][]float32{{5, 1, 0, 2}, {0, -4, 1, 3}, {1, 0, 2, 8}}[rank]
}

// sums returns what a member gets for one gradient, and then for zeros.
func sums(ctx context.Context, c *collective.Comm) (results [][]float32, err error) {
	compressor := Compressor{K: 2}
	for _, gradient := range [][]float32{gradientOf(c.Rank()), make([]float32, 4)} {
		if err := compressor.AllReduce(ctx, c, gradient); err != nil {
			return nil, err
		}
		results = append(results, gradient)
	}
	return results, nil
}

func TestTheLargestElementsArriveFirstAndTheRestLater(t *testing.T) {
	check := func(ctx context.Context, c *collective.Comm) error {
		got, err := sums(ctx, c)
		if diff := cmp.Diff([][]float32{{5, -4, 2, 13}, {1, 1, 1, 0}}, got); err == nil && diff != "" {
			t.Errorf("member %d (-want +got)\n%s", c.Rank(), diff)
		}
		return err
	}
	if err := collective.Run(t.Context(), 3, check); err != nil {
		t.Errorf("in shared memory: %v", err)
	}
	if err := collective.RunOver(t.Context(), testutil.MemoryTransports(3), check); err != nil {
		t.Errorf("over a transport: %v", err)
	}
}

func TestNoOrderOfArrivalChangesItAndNoCrashHangsIt(t *testing.T) {
	if err := testutil.CheckSchedules(t, 3, sums); err != nil {
		t.Error(err)
	}
}

func TestGradientsOfDifferentLengthsAreRefused(t *testing.T) {
	err := collective.Run(t.Context(), 2, func(ctx context.Context, c *collective.Comm) error {
		return (&Compressor{K: 1}).AllReduce(ctx, c, make([]float32, 4+c.Rank()))
	})
	if !errors.Is(err, tensor.InvalidArgument) {
		t.Errorf("got %v", err)
	}
}
