package dataset_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// numerals gives each example's number as text, in memory that it reuses. It fails with err in place of its end.
type numerals struct {
	next, count int
	err         error
	text        []byte
	values      [1]any
}

func (r *numerals) Read(context.Context) ([]any, error) {
	if r.next == r.count {
		return nil, r.err
	}
	r.text = strconv.AppendInt(r.text[:0], int64(r.next), 10)
	r.values[0] = r.text
	r.next++
	return r.values[:], nil
}

type markedNumerals struct{ numerals }

func (r *markedNumerals) Bookmark() ([]byte, error) { return []byte(strconv.Itoa(r.next)), nil }

func (r *markedNumerals) Resume(bookmark []byte) (err error) {
	r.next, err = strconv.Atoi(string(bookmark))
	return err
}

func streamOfNumerals(count, batchSize int, marked bool, options ...dataset.Option) *dataset.Stream {
	return kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
		if marked {
			return &markedNumerals{numerals{count: count, err: io.EOF}}, nil
		}
		return &numerals{count: count, err: io.EOF}, nil
	}, batchSize, options...))
}

// onNumber is a map of numerals, or of a table's numbers.
func onNumber(apply func(ctx context.Context, random *rand.Rand, number int64) ([]any, error)) dataset.Option {
	return dataset.WithMap(7, func(ctx context.Context, random *rand.Rand, values []any) ([]any, error) {
		if t, ok := values[0].(*tensor.Tensor); ok {
			return apply(ctx, random, kit.Must(tensor.View[int64](t))[0])
		}
		return apply(ctx, random, kit.Must(strconv.ParseInt(string(values[0].([]byte)), 10, 64)))
	})
}

// A drawn is an example of the map in the test below.
type drawn struct{ Number, Random int64 }

func drawsOf(source dataset.Source, from dataset.Cursor) (batches [][]drawn, cursors []dataset.Cursor) {
	for b, err := range source.Epoch(context.Background(), from) {
		b = kit.Must(b, err)
		numbers, draws := kit.Must(tensor.View[int64](b.Fields[0])), kit.Must(tensor.View[int64](b.Fields[1]))
		rows := []drawn{}
		for i := range numbers {
			rows = append(rows, drawn{numbers[i], draws[i]})
		}
		batches, cursors = append(batches, rows), append(cursors, b.Next)
	}
	return batches, cursors
}

func TestAMapKeepsOrderCursorsAndDrawsOnAnyPlacement(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(r *rapid.T) {
		count, batchSize := rapid.IntRange(0, 40).Draw(r, "count"), rapid.IntRange(1, 9).Draw(r, "batch size")
		kind := rapid.SampledFrom([]string{"table", "stream", "bookmarks"}).Draw(r, "kind")
		var common []dataset.Option
		if rapid.Bool().Draw(r, "shuffled") {
			common = append(common, dataset.WithShuffle(3), dataset.WithShuffleWindow(rapid.IntRange(1, 15).Draw(r, "window")))
		}
		if rapid.Bool().Draw(r, "lossy") {
			common = append(common, dataset.WithoutShortBatch())
		}
		var calls atomic.Int64
		draw := onNumber(func(_ context.Context, random *rand.Rand, number int64) ([]any, error) {
			calls.Add(1)
			return []any{number, random.Int64()}, nil
		})
		numbers := make([]int64, count)
		for i := range numbers {
			numbers[i] = int64(i)
		}
		source := func(options ...dataset.Option) dataset.Source {
			options = slices.Concat(common, options, []dataset.Option{
				dataset.WithWorkers(rapid.IntRange(1, 12).Draw(r, "workers")), dataset.WithPrefetch(rapid.IntRange(0, 3).Draw(r, "prefetch")),
			})
			if kind == "table" {
				return kit.Must(dataset.NewTable([]any{numbers}, batchSize, options...))
			}
			return streamOfNumerals(count, batchSize, kind == "bookmarks", options...)
		}
		start := dataset.Cursor{Epoch: 2}
		whole, cursors := drawsOf(source(draw), start)

		inOrder, _ := drawsOf(streamOfNumerals(count, 100, false, draw), start)
		for _, example := range slices.Concat(whole...) {
			kit.Equal(t, example, inOrder[0][example.Number])
		}
		if count < 10 || kind == "table" { // without a map, the numerals must have one length
			var plain []dataset.Cursor
			for b, err := range source().Epoch(t.Context(), start) {
				plain = append(plain, kit.Must(b, err).Next)
			}
			kit.Equal(t, cursors, plain)
		}
		if len(whole) == 0 {
			return
		}

		at := rapid.IntRange(0, len(whole)-1).Draw(r, "resumed after")
		calls.Store(0)
		rest, restCursors := drawsOf(source(draw), cursors[at])
		kit.Equal(t, slices.Concat(rest...), slices.Concat(whole[at+1:]...))
		kit.Equal(t, slices.Concat(cursors[:at+1], restCursors), cursors)
		kit.Equal(t, int(calls.Load()), len(slices.Concat(rest...)))

		calls.Store(0)
		left, leftCursors := drawsOf(source(draw, dataset.WithPartition(0, 3, 4)), start)
		right, _ := drawsOf(source(draw, dataset.WithPartition(3, 4, 4)), start)
		kit.Equal(t, leftCursors, cursors)
		for i := range whole {
			kit.Equal(t, slices.Concat(left[i], right[i]), whole[i])
		}
		if extra := int(calls.Load()) - len(slices.Concat(whole...)); extra > 1 { // one, for the shape of an empty batch
			r.Fatalf("the processes mapped %d examples that are not theirs", extra)
		}
	})
}

// Checkpoints resume with these.
func TestTheDrawsOfAMapAreFixed(t *testing.T) {
	t.Parallel()
	draw := onNumber(func(_ context.Context, random *rand.Rand, number int64) ([]any, error) {
		return []any{number, random.Int64()}, nil
	})
	got, _ := drawsOf(streamOfNumerals(4, 4, false, draw), dataset.Cursor{Epoch: 2})
	kit.Equal(t, got[0][3].Random, rand.New(rand.NewChaCha8([32]byte{0: 7, 8: 2, 16: 3})).Int64())
}

func TestMappedFieldsArePaddedToTheWholeBatchsLength(t *testing.T) {
	t.Parallel()
	repeat := onNumber(func(_ context.Context, _ *rand.Rand, number int64) ([]any, error) { return []any{number}, nil })
	then := dataset.WithMap(0, func(_ context.Context, _ *rand.Rand, values []any) ([]any, error) {
		return []any{slices.Repeat([]int64{values[0].(int64)}, int(values[0].(int64)))}, nil
	})
	var got []string
	for b, err := range streamOfNumerals(4, 4, false, repeat, then, dataset.WithPadding(0, -1), dataset.WithMask(0), dataset.WithPartition(0, 1, 2)).Epoch(t.Context(), dataset.Cursor{}) {
		got = append(got, fmt.Sprint(kit.Must(b, err).Fields))
	}
	kit.Equal(t, got, []string{"[[[-1, -1, -1], [1, -1, -1]] [[false, false, false], [true, false, false]]]"})
}

func TestTheFirstFailureInTheDatasOrderIsReported(t *testing.T) {
	t.Parallel()
	errEarly, errLate := errors.New("early"), errors.New("late")
	for name, c := range map[string]struct {
		fail func() ([]any, error)
		want error
	}{
		"an error":      {func() ([]any, error) { return nil, errEarly }, errEarly},
		"a panic":       {func() ([]any, error) { panic("early") }, tensor.Internal},
		"Goexit":        {func() ([]any, error) { runtime.Goexit(); return nil, nil }, tensor.Internal},
		"no fields":     {func() ([]any, error) { return nil, nil }, tensor.InvalidArgument},
		"another shape": {func() ([]any, error) { return []any{[]int64{1}}, nil }, tensor.InvalidArgument},
	} {
		for _, workers := range []int{1, 8} {
			t.Run(fmt.Sprint(name, workers), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					failing := onNumber(func(_ context.Context, _ *rand.Rand, number int64) ([]any, error) {
						switch number {
						case 5:
							time.Sleep(time.Second)
							return c.fail()
						case 6:
							return nil, errLate
						}
						return []any{number}, nil
					})
					stream := kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
						return &numerals{count: 7, err: errLate}, nil
					}, 4, failing, dataset.WithWorkers(workers)))
					kit.Error(t, drain(t, stream), c.want, "example 5")
				})
			})
		}
	}
}

func TestAMapRunsInParallelReadsLittleAheadAndStops(t *testing.T) {
	t.Parallel()
	for _, cancels := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) { // which fails if a goroutine is left
			const workers = 6
			var read, waiting atomic.Int64
			blocking := onNumber(func(ctx context.Context, _ *rand.Rand, number int64) ([]any, error) {
				if number > 1 {
					waiting.Add(1)
					<-ctx.Done()
				}
				return []any{number}, ctx.Err()
			})
			reader := readerFunc(func(context.Context) ([]any, error) { return []any{tensor.Scalar(read.Add(1) - 1)}, nil })
			stream := kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) { return reader, nil }, 2, blocking, dataset.WithWorkers(workers)))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var last error
			for _, last = range stream.Epoch(ctx, dataset.Cursor{}) {
				synctest.Wait()
				kit.Equal(t, waiting.Load(), workers)
				kit.Equal(t, read.Load(), 2+2+workers)
				if !cancels {
					break
				}
				cancel()
			}
			kit.Equal(t, errors.Is(last, context.Canceled), cancels)
		})
	}
}

func TestAMapGetsCopiesOfWhatAReaderReuses(t *testing.T) {
	t.Parallel()
	type record struct{ Parts map[string][][]int64 }
	number, held := []int64{0}, tensor.Scalar(int64(0))
	values := []any{record{map[string][][]int64{"a": {number}}}, held, nil, (*tensor.Tensor)(nil)}
	stream := kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
		return readerFunc(func(context.Context) ([]any, error) {
			if number[0] == 3 {
				return nil, io.EOF
			}
			number[0]++
			kit.Must(tensor.View[int64](held))[0]--
			return values, nil
		}), nil
	}, 3, dataset.WithMap(0, func(_ context.Context, _ *rand.Rand, values []any) ([]any, error) {
		return []any{values[0].(record).Parts["a"][0][0], values[1]}, nil
	})))
	got, _ := drawsOf(stream, dataset.Cursor{})
	kit.Equal(t, got, [][]drawn{{{1, -1}, {2, -2}, {3, -3}}})

	number[0], values[2] = 0, values
	kit.Error(t, drain(t, stream), tensor.InvalidArgument, "holds itself")
}

func TestBadMapOptionsAreRefused(t *testing.T) {
	t.Parallel()
	for word, option := range map[string]dataset.Option{"function": dataset.WithMap(0, nil), "0 goroutines": dataset.WithWorkers(0)} {
		_, err := dataset.NewTable([]any{[]int{1}}, 1, option)
		kit.Error(t, err, tensor.InvalidArgument, word)
	}
}

// BenchmarkMappedStreamMemory reports by how much the process grows for a stream, and for one ten times as long.
func BenchmarkMappedStreamMemory(b *testing.B) {
	expand := onNumber(func(_ context.Context, _ *rand.Rand, number int64) ([]any, error) {
		return []any{slices.Repeat([]int64{number}, 512)}, nil
	})
	for b.Loop() {
		for _, count := range []int{100_000, 1_000_000} {
			growth := kit.Growth(func() {
				for _, err := range streamOfNumerals(count, 64, false, expand, dataset.WithShuffle(1)).Epoch(b.Context(), dataset.Cursor{}) {
					kit.OK(b, err)
				}
			})
			b.ReportMetric(float64(growth)/kit.MiB, fmt.Sprintf("MiB/%d-examples", count))
		}
	}
}
