package dataset_test

import (
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// repeated gives examples of a byte, and a new slice full of the example's number.
type repeated struct{ next, count, length int }

func (r *repeated) Read(context.Context) ([]any, error) {
	if r.next == r.count {
		return nil, io.EOF
	}
	r.next++
	return []any{uint8(r.next - 1), slices.Repeat([]int32{int32(r.next - 1)}, r.length)}, nil
}

func streamOfRepeated(count, length, batchSize int, options ...dataset.Option) *dataset.Stream {
	return kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
		return &repeated{count: count, length: length}, nil
	}, batchSize, options...))
}

func drain(t *testing.T, source dataset.Source) error {
	for _, err := range source.Epoch(t.Context(), dataset.Cursor{}) {
		if err != nil {
			return err
		}
	}
	return nil
}

func TestAShuffleWindowTakesLittleMoreThanItsSize(t *testing.T) {
	t.Parallel()
	kit.Alone(t, func() {
		const window = 128 * kit.MiB / 4096
		stream, before := streamOfRepeated(window+1000, 1024, 32, dataset.WithShuffle(1), dataset.WithShuffleWindow(window)), kit.Resident()
		kit.GrowsAtMost(t, 170*kit.MiB, func() { kit.OK(t, drain(t, stream)) })
		if left := kit.Resident() - before; left > 42*kit.MiB {
			t.Errorf("%d MiB were left after the epoch", left/kit.MiB)
		}
	})
}

// Checkpoints resume by position, so a seed's order is fixed for good.
func TestTheOrderOfAShuffleIsFixed(t *testing.T) {
	t.Parallel()
	const seed, epoch, count = 3, 2, 700
	order := func(window int) (order []int32) {
		for first := 0; first < count; first += window {
			random := rand.New(rand.NewPCG(seed+uint64(first)*0x9e3779b97f4a7c15, epoch))
			for _, row := range random.Perm(min(window, count-first)) {
				order = append(order, int32(first+row))
			}
		}
		return order
	}
	check := func(source dataset.Source, length int, want []int32) {
		for b, err := range source.Epoch(t.Context(), dataset.Cursor{Epoch: epoch}) {
			kit.OK(t, err)
			bytes, rows := b.Fields[0].Bytes(), kit.Must(tensor.View[int32](b.Fields[1]))
			for i := range b.Len() {
				if bytes[i] != uint8(want[i]) || !slices.Equal(rows[i*length:][:length], slices.Repeat(want[i:i+1], length)) {
					t.Fatalf("with rows of %d, example %d is not where it was", length, want[i])
				}
			}
			want = want[b.Len():]
		}
		kit.Equal(t, len(want), 0)
	}
	for _, length := range []int{0, 1, 333, 17_000} {
		check(streamOfRepeated(count, length, 64, dataset.WithShuffle(seed), dataset.WithShuffleWindow(300)), length, order(300))
	}
	bytes, numbers := make([]uint8, count), make([]int32, count)
	for i := range count {
		bytes[i], numbers[i] = uint8(i), int32(i)
	}
	check(kit.Must(dataset.NewTable([]any{bytes, numbers}, 64, dataset.WithShuffle(seed))), 1, order(count))
}

func TestMoreEmptyRowsThanCanBeShuffledAreRefused(t *testing.T) {
	t.Parallel()
	for _, rows := range []any{kit.Must(tensor.Zeros(tensor.Float32, 1<<40, 0)), make([][0]float32, 1<<40)} {
		table, err := dataset.NewTable([]any{rows}, 1<<39, dataset.WithShuffle(1))
		if err == nil {
			err = drain(t, table)
		}
		kit.Error(t, err, tensor.ResourceExhausted, "1099511627776", "WithShuffle")
		kit.OK(t, drain(t, kit.Must(dataset.NewTable([]any{rows}, 1<<39))))
	}
}

func TestSourcesPastUlimitGiveErrors(t *testing.T) {
	t.Parallel()
	kit.UnderUlimits(t, 200*kit.MiB, func(t *testing.T) {
		kit.Error(t, drain(t, streamOfRepeated(10_000, 1<<16, 4, dataset.WithShuffle(1))), tensor.ResourceExhausted)
		kit.Error(t, drain(t, streamOfRepeated(10_000, 1<<16, 240)), tensor.ResourceExhausted)
		bytes := kit.Must(tensor.Zeros(tensor.Uint8, 30*kit.MiB))
		table, err := dataset.NewTable([]any{bytes}, 4, dataset.WithShuffle(1))
		if err == nil {
			err = drain(t, table)
		}
		kit.Error(t, err, tensor.ResourceExhausted, "order")
	})
}
