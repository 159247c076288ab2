package ops_test

import (
	"testing"

	"github.com/lockstep/lockstep/internal/step"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func scattered(s *ops.Scope, start, stop int, skipped ...int) *ops.Scope {
	return (*ops.Scope)((*step.Scope)(s).Part(start, stop, skipped))
}

func TestAScatteredPartDrawsWhatItsRowsWouldInTheWholeBatch(t *testing.T) {
	d := kit.Parallel(t, 2)
	draw := func(s *ops.Scope, rows int) ops.Handle {
		return parallel.AllGather(s, ops.RandomUniform(s, parallel.Shard(s, make([][2]float32, rows))))
	}
	want := kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
		return ops.Gather(s, draw(s, 5), 0, ops.Const(s, []int{0, 1, 3, 2, 4}))
	}, ops.WithSeed(1, 2)))
	got := kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
		return ops.Concat(s, 0, draw(scattered(s, 0, 3, 0, 1), 3), draw(scattered(s, 3, 5, 2, 3), 2))
	}, ops.WithSeed(1, 2)))
	kit.Equal(t, got, want)

	kit.Refused(t, d, func(s *ops.Scope) { scattered(s, 0, 1, 0, -1) }, "negative")
	err := kit.Try(t, d, func(s *ops.Scope) { draw(scattered(s, 0, 1, 0), 1) }, ops.WithSeed(1, 2))
	kit.Error(t, err, tensor.InvalidArgument, "a count for each")
}
