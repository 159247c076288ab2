package dataset_test

import (
	"context"
	"io"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func streamOver(examples [][]any, batchSize int, options ...dataset.Option) (*dataset.Stream, error) {
	return dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
		rest := examples
		return readerFunc(func(context.Context) ([]any, error) {
			if len(rest) == 0 {
				return nil, io.EOF
			}
			defer func() { rest = rest[1:] }()
			return rest[0], nil
		}), nil
	}, batchSize, options...)
}

// batchesOf returns copies of the batches' fields, and the cursors after them.
func batchesOf(source dataset.Source, from dataset.Cursor) (all [][]*tensor.Tensor, cursors []dataset.Cursor, _ error) {
	for batch, err := range source.Epoch(context.Background(), from) {
		if err != nil {
			return nil, nil, err
		}
		var fields []*tensor.Tensor
		for _, field := range batch.Fields {
			fields = append(fields, field.Clone())
		}
		all, cursors = append(all, fields), append(cursors, batch.Next)
	}
	return all, cursors, nil
}

func TestEachFieldIsPaddedToItsLongestWithItsValue(t *testing.T) {
	stream := kit.Must(streamOver([][]any{
		{[]int16{1}, 7, [][2]float32{{1, 2}, {3, 4}}},
		{[]int16{2, 3, 4}, 8, [][2]float32{{5, 6}}},
		{[]int16{}, 9, [][2]float32{{7, 8}}},
	}, 2, dataset.WithPadding(0, -100), dataset.WithPadding(2, 0.5), dataset.WithMask(2), dataset.WithMask(0)))
	got, _, err := batchesOf(stream, dataset.Cursor{})
	kit.OK(t, err)
	want := [][]any{
		{
			[][]int16{{1, -100, -100}, {2, 3, 4}}, []int{7, 8}, [][][]float32{{{1, 2}, {3, 4}}, {{5, 6}, {0.5, 0.5}}},
			[][]bool{{true, true}, {true, false}}, [][]bool{{true, false, false}, {true, true, true}},
		},
		{[][]int16{{-100}}, []int{9}, [][][]float32{{{7, 8}}}, [][]bool{{true}}, [][]bool{{false}}},
	}
	kit.Equal(t, len(got), len(want))
	for i, fields := range want {
		kit.Equal(t, len(got[i]), len(fields))
		for j, field := range fields {
			kit.Equal(t, got[i][j], kit.Must(tensor.From(field)))
		}
	}
}

func TestPaddedStreamsShuffleResumeAndPartitionAsOthersDo(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		// The long ones fill chunks of a window, or take their own.
		lengths := rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 2, 3, 5, 2000, 2040, 9000}), 0, 9).Draw(t, "lengths")
		size, multiple := rapid.IntRange(1, 5).Draw(t, "size"), rapid.IntRange(1, 4).Draw(t, "multiple")
		order := []dataset.Option{dataset.WithPrefetch(rapid.IntRange(0, 2).Draw(t, "prefetch"))}
		if rapid.Bool().Draw(t, "shuffled") {
			order = append(order, dataset.WithShuffle(1), dataset.WithShuffleWindow(rapid.IntRange(1, 9).Draw(t, "window")))
		}
		var ids, sequences [][]any
		for id, length := range lengths {
			ids, sequences = append(ids, []any{id}), append(sequences, []any{id, slices.Repeat([]int64{int64(id)}, length)})
		}
		read := func(examples [][]any, from dataset.Cursor, options ...dataset.Option) ([][]*tensor.Tensor, []dataset.Cursor) {
			batches, cursors, err := batchesOf(kit.Must(streamOver(examples, size, append(options, order...)...)), from)
			return kit.Must(batches, err), cursors
		}
		padded := func(from dataset.Cursor, partition dataset.Option) [][]*tensor.Tensor {
			batches, _ := read(sequences, from, dataset.WithPadding(1, -1), dataset.WithMask(1), dataset.WithPaddingToMultiple(multiple), partition)
			return batches
		}
		same := func(what string, got, want any) {
			if !cmp.Equal(got, want, cmpopts.EquateEmpty()) {
				t.Fatalf("%s: got %v, want %v", what, got, want)
			}
		}

		want, cursors := read(ids, dataset.Cursor{})
		for i, fields := range want {
			want[i] = append(fields, paddedSequences(kit.Must(tensor.View[int64](fields[0])), lengths, multiple)...)
		}
		same("batches", padded(dataset.Cursor{}, nil), want)
		if len(cursors) > 0 {
			i := rapid.IntRange(0, len(cursors)-1).Draw(t, "cursor")
			same("resumed", padded(cursors[i], nil), want[i+1:])
		}
		for i, fields := range padded(dataset.Cursor{}, dataset.WithPartition(1, 2, 2)) {
			for j, field := range fields {
				rows := want[i][j].Shape()[0]
				same("partition", field, kit.Must(want[i][j].Rows((rows+1)/2, rows)))
			}
		}
	})
}

// paddedSequences returns the sequences that repeat their ids, padded with -1, and their mask.
func paddedSequences(ids []int64, lengths []int, multiple int) []*tensor.Tensor {
	length := multiple
	for _, id := range ids {
		length = max(length, (lengths[id]+multiple-1)/multiple*multiple)
	}
	values, mask := slices.Repeat([]int64{-1}, len(ids)*length), make([]bool, len(ids)*length)
	for row, id := range ids {
		for i := range lengths[id] {
			values[row*length+i], mask[row*length+i] = id, true
		}
	}
	return []*tensor.Tensor{kit.Must(tensor.Wrap(values, len(ids), length)), kit.Must(tensor.Wrap(mask, len(ids), length))}
}

func TestMistakesInPaddingAreExplained(t *testing.T) {
	examples := [][]any{{[]uint16{1}, 1, [][]float32{{1}}}, {[]uint16{1, 2}, 2, [][]float32{{1, 2}}}}
	first := dataset.WithPadding(0, 0)
	for words, options := range map[string][]dataset.Option{
		"vary with dataset.WithPadding":       nil,
		"uint16 cannot hold the padding -100": {dataset.WithPadding(0, -100)},
		"cannot hold the padding 0.5":         {dataset.WithPadding(0, 0.5)},
		"field 1 is a scalar":                 {dataset.WithPadding(1, 0)},
		"field 3 cannot be padded":            {dataset.WithPadding(3, 0)},
		"field -1 cannot be padded":           {dataset.WithPadding(-1, 0)},
		"example 1: field 2 is float32[1,2]":  {first, dataset.WithPadding(2, 0)},
		"field 2 has a mask":                  {first, dataset.WithMask(2)},
		"a multiple of 0":                     {first, dataset.WithPaddingToMultiple(0)},
		"no field is padded":                  {dataset.WithPaddingToMultiple(8)},
	} {
		stream, err := streamOver(examples, 2, options...)
		if err == nil {
			_, _, err = batchesOf(stream, dataset.Cursor{})
		}
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
	_, err := dataset.NewTable([]any{[][]int{{1}}}, 1, first)
	kit.Error(t, err, tensor.InvalidArgument, "NewStream")
}
