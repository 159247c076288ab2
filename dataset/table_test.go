package dataset_test

import (
	"context"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

var fields = []any{[]int32{0, 1, 2, 3, 4, 5, 6}, [][]float64{{0, 0}, {1, -1}, {2, -2}, {3, -3}, {4, -4}, {5, -5}, {6, -6}}}

func epoch(t *testing.T, number, batchSize int, options ...dataset.Option) (batches [][]int32) {
	for batch, err := range kit.Must(dataset.NewTable(fields, batchSize, options...)).Epoch(t.Context(), dataset.Cursor{Epoch: number}) {
		kit.OK(t, err)
		ids := kit.Must(tensor.Values[int32](batch.Fields[0]))
		for i, id := range ids {
			kit.Equal(t, kit.Must(tensor.View[float64](batch.Fields[1]))[2*i+1], -float64(id))
		}
		batches = append(batches, ids)
	}
	return batches
}

func TestTheShortLastBatchIsKept(t *testing.T) {
	t.Parallel()
	kit.Equal(t, epoch(t, 0, 3), [][]int32{{0, 1, 2}, {3, 4, 5}, {6}})
	kit.Equal(t, epoch(t, 0, 3, dataset.WithoutShortBatch()), [][]int32{{0, 1, 2}, {3, 4, 5}})
	kit.Equal(t, epoch(t, 0, 1<<62), [][]int32{{0, 1, 2, 3, 4, 5, 6}})
}

func TestAShuffleDependsOnlyOnTheSeedAndTheEpoch(t *testing.T) {
	t.Parallel()
	order := slices.Concat(epoch(t, 0, 3, dataset.WithShuffle(1))...)
	kit.Equal(t, slices.Sorted(slices.Values(order)), fields[0].([]int32))
	kit.Equal(t, epoch(t, 0, 7, dataset.WithShuffle(1))[0], order)
	if slices.Equal(order, epoch(t, 1, 7, dataset.WithShuffle(1))[0]) || slices.Equal(order, epoch(t, 0, 7, dataset.WithShuffle(2))[0]) {
		t.Error("another epoch or seed gave the same order")
	}
}

func TestBadTablesAreRefused(t *testing.T) {
	t.Parallel()
	for words, bad := range map[string][]any{"at least one field": nil, "field 1 has shape [1]": {[]int{1, 2}, []int{1}}, "field 0 has shape []": {1}, "field 0: cannot": {"x"}} {
		_, err := dataset.NewTable(bad, 1)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
}

func TestAnEpochEndsWithItsContext(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var errs []bool
	for _, err := range kit.Must(dataset.NewTable(fields, 1)).Epoch(ctx, dataset.Cursor{}) {
		errs = append(errs, err != nil)
		cancel()
	}
	kit.Equal(t, errs, []bool{false, true})
}
