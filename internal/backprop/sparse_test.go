package backprop_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestSumRowsNeedsLookups(t *testing.T) {
	d := kit.Parallel(t, 3)
	table := kit.Variable(t, d, "table", [][]float32{{1, 2}})
	kit.Refused(t, d, func(s *ops.Scope) { backprop.SumRows(s, table.Type()) }, "at least one part")
	kit.Refused(t, d, func(s *ops.Scope) { backprop.SumRows(s, table.Type(), backprop.Lookups{}) }, "Partial.Total")
}

// A GPU runs the decomposition, whose scatter sums frequent rows in blocks, and cuts a long list of indices into rounds.
func TestRepeatedRowsAreSummedInOneOrderOnAnyDevice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{100, 3000, kit.Size(140_000, 129)} {
		ids, values := make([]int64, count), make([][2]float32, count)
		for i := range ids {
			ids[i], values[i] = random.Int64N(1<<random.IntN(16)), [2]float32{random.Float32(), float32(math.Copysign(0, -1))}
		}
		summed := func(d customdevice.Device) (results []*tensor.Tensor) {
			kit.Run(t, d, func(s *ops.Scope) {
				sums := backprop.SumRows(s, customdevice.NewType(tensor.Float32, tensor.Shape{1 << 16, 2}), backprop.Lookups{Indices: parallel.Shard(s, ids), Values: parallel.Shard(s, values)})
				results = append(results, kit.Must(sums.Indices.Read(t.Context())), kit.Must(sums.Values.Read(t.Context())))
			})
			return results
		}
		kit.Equal(t, summed(kit.Parallel(t, 2)), summed(kit.Failing(kit.CPU(t, 0), "Coalesce", customdevice.ErrDeclined)))
	}
}
