package dataset_test

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/even"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// A counter gives the numbers below its end, each with a second field.
type counter struct {
	next, end int
	reads     *int
	closed    *bool
}

func (c *counter) Read(context.Context) ([]any, error) {
	if c.next == c.end {
		return nil, io.EOF
	}
	c.next++
	*c.reads++
	return []any{int32(c.next - 1), []float64{0, float64(1 - c.next)}}, nil
}

func (c *counter) Close() error {
	*c.closed = true
	return nil
}

type markedCounter struct{ counter }

func (c *markedCounter) Bookmark() ([]byte, error) { return []byte{byte(c.next)}, nil }

func (c *markedCounter) Resume(bookmark []byte) error {
	c.next = int(bookmark[0])
	return nil
}

func collect(t rapid.TB, source dataset.Source, from dataset.Cursor) (ids [][]int32, cursors []dataset.Cursor) {
	for batch, err := range source.Epoch(context.Background(), from) {
		if err != nil {
			t.Fatal(err)
		}
		own := kit.Must(tensor.Values[int32](batch.Fields[0]))
		for i, id := range own {
			if second := kit.Must(tensor.View[float64](batch.Fields[1]))[2*i+1]; second != -float64(id) {
				t.Fatalf("example %d has the field %v", id, second)
			}
		}
		ids, cursors = append(ids, own), append(cursors, batch.Next)
	}
	return ids, cursors
}

func TestAnySourceResumesAtEachCursorAndPartitionsAsShardDoes(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		total, size, window := rapid.IntRange(0, 7).Draw(t, "total"), rapid.IntRange(1, 8).Draw(t, "size"), rapid.IntRange(1, 8).Draw(t, "window")
		options := []dataset.Option{dataset.WithPrefetch(rapid.IntRange(0, 2).Draw(t, "prefetch"))}
		if rapid.Bool().Draw(t, "shuffled") {
			options = append(options, dataset.WithShuffle(1), dataset.WithShuffleWindow(window))
		}
		kind, reads, closed := rapid.SampledFrom([]string{"table", "stream", "marked"}).Draw(t, "kind"), 0, false
		source := func(more ...dataset.Option) dataset.Source {
			if kind == "table" {
				second := kit.Must(kit.Must(tensor.From(fields[1])).Rows(0, total))
				return kit.Must(dataset.NewTable([]any{fields[0].([]int32)[:total], second}, size, append(more, options...)...))
			}
			return kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
				c := counter{0, total, &reads, &closed}
				return map[string]dataset.Reader{"stream": &c, "marked": &markedCounter{c}}[kind], nil
			}, size, append(more, options...)...))
		}
		same := func(what string, got, want any) {
			if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
				t.Fatal(what, diff)
			}
		}
		whole, cursors := collect(t, source(), dataset.Cursor{Epoch: 1})
		same("examples", slices.Sorted(slices.Values(slices.Concat(whole...))), fields[0].([]int32)[:total])
		same("batches", slices.Collect(slices.Chunk(slices.Concat(whole...), size)), whole)
		same("closed", closed, kind != "table")
		for i, cursor := range cursors {
			reads = 0
			rest, _ := collect(t, source(), cursor)
			same("resumed", rest, whole[i+1:])
			if kind == "marked" && reads > total-cursor.Examples+max(window, size) {
				t.Fatalf("resuming at %v read %d examples", cursor, reads)
			}
		}
		first, _ := collect(t, source(dataset.WithPartition(0, 1, 3)), dataset.Cursor{Epoch: 1})
		others, _ := collect(t, source(dataset.WithPartition(1, 3, 3)), dataset.Cursor{Epoch: 1})
		for i, batch := range whole {
			rows := even.Parts(len(batch), 3)[0]
			same("partitions", [][]int32{first[i], others[i]}, [][]int32{batch[:rows], batch[rows:]})
		}
	})
}

type readerFunc func(context.Context) ([]any, error)

func (f readerFunc) Read(ctx context.Context) ([]any, error) { return f(ctx) }

func streamOf(read readerFunc, options ...dataset.Option) dataset.Source {
	return kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) { return read, nil }, 1, options...))
}

func TestAStreamPrefetchesSoFarAndStopsWithItsConsumer(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var reads atomic.Int64
		endless := streamOf(func(context.Context) ([]any, error) { return []any{reads.Add(1)}, nil }, dataset.WithPrefetch(3))
		for batch, err := range endless.Epoch(t.Context(), dataset.Cursor{}) {
			kit.OK(t, err)
			synctest.Wait()
			if id := kit.Must(tensor.Item[int64](batch.Fields[0])); reads.Load() != id+3 || id == 10 {
				kit.Equal(t, id, 10)
				break
			}
		}
	})
}

func TestABadExampleEndsTheEpochWithItsNumber(t *testing.T) {
	t.Parallel()
	for words, second := range map[string]func() ([]any, error){
		"example 1: field 0 is int64[1], but was int64[]": func() ([]any, error) { return []any{[]int{1}}, nil },
		"example 1: it has 2 fields":                      func() ([]any, error) { return []any{1, 1}, nil },
		"example 1: unexpected EOF":                       func() ([]any, error) { return nil, io.ErrUnexpectedEOF },
		"none and io.EOF":                                 func() ([]any, error) { return []any{1}, io.EOF },
		"panic in":                                        func() ([]any, error) { panic("broken") },
		"Goexit":                                          func() ([]any, error) { runtime.Goexit(); return nil, nil },
	} {
		reads := []func() ([]any, error){func() ([]any, error) { return []any{1}, nil }, second}
		var errs []error
		for _, err := range streamOf(func(context.Context) ([]any, error) {
			defer func() { reads = reads[1:] }()
			return reads[0]()
		}).Epoch(t.Context(), dataset.Cursor{}) {
			errs = append(errs, err)
		}
		if len(errs) != 2 || errs[0] != nil || !strings.Contains(fmt.Sprint(errs[1]), words) {
			t.Errorf("got %v, want %q", errs, words)
		}
	}
	for _, source := range []dataset.Source{streamOf(func(context.Context) ([]any, error) { return nil, io.EOF }), kit.Must(dataset.NewTable(fields, 1))} {
		var last error
		for _, err := range source.Epoch(t.Context(), dataset.Cursor{Examples: 8}) {
			last = err
		}
		kit.Error(t, last, tensor.OutOfRange, "after example 8")
	}
}
