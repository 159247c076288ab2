package autodiff_test

import (
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestOnlyASourceThatIsNothingButLookedUpGetsRows(t *testing.T) {
	d := kit.Parallel(t, 3)
	first := [][]float32{{1, 2}, {3, 4}, {5, 6}, {7, 8}}
	table, tied, byColumn, unused := kit.Variable(t, d, "table", first), kit.Variable(t, d, "tied", first), kit.Variable(t, d, "by column", first), kit.Variable(t, d, "unused", first)
	kit.Run(t, d, func(s *ops.Scope) {
		ids := parallel.Shard(s, [][]int32{{3, 1}, {3, 3}}) // the last replica has none
		tape := autodiff.Record(s)
		rows := ops.Add(s, ops.Gather(s, table.Read(s), 0, ids), ops.Gather(s, tied.Read(s), 0, ids))
		mirrored := ops.Concat(s, 0, tied.Read(s), ops.Gather(s, byColumn.Read(s), 1, ops.Const(s, []int{1, 1})), ops.Gather(s, table.Read(s), 0, ops.Const(s, []int{1})))
		target := ops.Add(s, parallel.Sum(s, rows), ops.Scale(s, ops.Sum(s, mirrored), 10))
		ops.Max(s, table.Read(s)) // which does not lead to the target

		sparse, dense := autodiff.SparseGradients(tape, target, table, tied, byColumn, unused), autodiff.Gradients(tape, target, table, tied, byColumn)
		kit.Is(t, dense[0], [][]float32{{0, 0}, {11, 11}, {0, 0}, {3, 3}})
		kit.Is(t, sparse[0].Indices, []int64{1, 3, -1, -1, -1, -1, -1})
		kit.Is(t, ops.Slice(s, sparse[0].Values, 1, 0, 1), [][]float32{{11}, {3}, {0}, {0}, {0}, {0}, {0}})
		for i := 1; i < 3; i++ {
			kit.Equal(t, sparse[i].Indices.IsZero(), true)
			kit.Is(t, sparse[i].Values, kit.Must(dense[i].Read(t.Context())))
		}
		kit.Equal(t, sparse[3] == autodiff.Rows{}, true)
	})
	kit.Refused(t, d, func(s *ops.Scope) { autodiff.SparseGradients(autodiff.Record(s), ops.Const(s, 1), table) }, "only floats")
}
