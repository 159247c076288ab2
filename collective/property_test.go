package collective_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// A numbers converts between a type and the one that the reference accumulates it in.
type numbers[T tensor.Element, Wide int8 | int32 | uint64 | float32 | float64] struct {
	widen  func(T) Wide
	narrow func(Wide) T
}

func plain[T int8 | int32 | uint64 | float32 | float64]() numbers[T, T] {
	same := func(x T) T { return x }
	return numbers[T, T]{same, same}
}

func (n numbers[T, Wide]) tree(inputs [][]T, i int, reduction collective.Reduction) Wide {
	if len(inputs) == 1 {
		return n.widen(inputs[0][i])
	}
	half := 1
	for 2*half < len(inputs) {
		half *= 2
	}
	switch a, b := n.tree(inputs[:half], i, reduction), n.tree(inputs[half:], i, reduction); reduction {
	case collective.Product:
		return a * b
	case collective.Min:
		return min(a, b)
	case collective.Max:
		return max(a, b)
	default:
		return a + b
	}
}

func (n numbers[T, Wide]) reduce(inputs [][]T, reduction collective.Reduction) []T {
	result := make([]T, len(inputs[0]))
	for i := range result {
		total := n.tree(inputs, i, reduction)
		if reduction == collective.Mean {
			total /= Wide(len(inputs))
		}
		result[i] = n.narrow(total)
	}
	return result
}

func part[T any](whole []T, index, parts int) []T {
	for i := range index {
		whole = whole[(len(whole)+parts-i-1)/(parts-i):]
	}
	return whole[:(len(whole)+parts-index-1)/(parts-index)]
}

func (n numbers[T, Wide]) check(t *rapid.T) {
	size := rapid.SampledFrom([]int{1, 2, 3, 5, 8, 17, 64}).Draw(t, "size")
	length := rapid.SampledFrom([]int{0, 1, 2, 63, 1025, 5000, 200_001 / size, 600_001 / size}).Draw(t, "length") / max(1, size/8)
	root, inPlace := rapid.IntRange(0, size-1).Draw(t, "root"), rapid.Bool().Draw(t, "in place")
	highest := map[bool]collective.Reduction{true: collective.Mean, false: collective.Max}[tensor.DTypeOf[T]().IsFloat()]
	reduction := collective.Reduction(rapid.IntRange(int(collective.Sum), int(highest)).Draw(t, "reduction"))
	random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
	destinations, even, uneven := random.Perm(size), make([][]T, size), make([][]T, size)
	for rank := range size {
		for range length {
			even[rank] = append(even[rank], n.narrow(Wide(random.Int32N(99)+1)/Wide(1+random.Int32N(30))))
		}
		uneven[rank] = even[rank][:random.IntN(length+1)]
	}
	total, joined := n.reduce(even, reduction), slices.Concat(uneven...)

	err := backends[rapid.SampledFrom(slices.Sorted(maps.Keys(backends))).Draw(t, "backend")](t.Context(), size, func(ctx context.Context, c comm) (err error) {
		rank := c.Rank()
		expect := func(name string, input, want []T, call func(dst, src []T) ([]T, error)) {
			src := slices.Clone(input)
			dst := make([]T, len(src))
			if inPlace {
				dst = src
			}
			switch got, callErr := call(dst, src); {
			case err != nil:
			case callErr != nil:
				err = callErr
			case !slices.Equal(got, want) || !inPlace && !slices.Equal(src, input):
				err = fmt.Errorf("%s gave a wrong result, or changed its input", name)
			}
		}
		atRoot := func(values []T) []T { return map[bool][]T{true: values}[rank == root] }
		var received []T
		for _, sent := range uneven {
			received = append(received, part(sent, rank, size)...)
		}
		expect("all-reduce", even[rank], total, func(dst, src []T) ([]T, error) { return dst, collective.AllReduce(ctx, c, dst, src, reduction) })
		expect("reduce", even[rank], atRoot(total), func(dst, src []T) ([]T, error) {
			return atRoot(dst), collective.Reduce(ctx, c, dst, src, reduction, root)
		})
		expect("reduce-scatter", even[rank], part(total, rank, size), func(dst, src []T) ([]T, error) { return collective.ReduceScatter(ctx, c, dst, src, reduction) })
		expect("broadcast", even[rank], even[root], func(dst, src []T) ([]T, error) { copy(dst, src); return dst, collective.Broadcast(ctx, c, dst, root) })
		expect("all-gather", uneven[rank], joined, func(dst, src []T) ([]T, error) { return collective.AllGather(ctx, c, dst, src) })
		expect("gather", uneven[rank], atRoot(joined), func(dst, src []T) ([]T, error) { return collective.Gather(ctx, c, dst, src, root) })
		expect("scatter", uneven[rank], part(uneven[root], rank, size), func(dst, src []T) ([]T, error) { return collective.Scatter(ctx, c, dst, src, root) })
		expect("all-to-all", uneven[rank], received, func(dst, src []T) ([]T, error) { return collective.AllToAll(ctx, c, dst, src) })
		expect("permute", uneven[rank], uneven[slices.Index(destinations, rank)], func(dst, src []T) ([]T, error) { return collective.Permute(ctx, c, dst, src, destinations) })
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryCollectiveAgreesWithASequentialReference(t *testing.T) {
	t.Parallel()
	checks := []func(*rapid.T){
		plain[float32]().check, plain[float64]().check, plain[int8]().check, plain[int32]().check, plain[uint64]().check,
		numbers[tensor.F16, float32]{tensor.F16.Float32, tensor.NewF16}.check, numbers[tensor.BF16, float32]{tensor.BF16.Float32, tensor.NewBF16}.check,
	}
	rapid.Check(t, func(t *rapid.T) { checks[rapid.IntRange(0, len(checks)-1).Draw(t, "type")](t) })
}
