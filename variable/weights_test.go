package variable_test

import (
	"path/filepath"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

type variables = []*variable.Variable

func TestWeightsMoveBetweenDevicesAndFloatWidths(t *testing.T) {
	path, from, to := filepath.Join(t.TempDir(), "w"), kit.Parallel(t, 2), kit.CPU(t, 0)
	kit.OK(t, variable.SaveWeights(t.Context(), path, variables{kit.Variable(t, from, "m", kit.M), kit.Variable(t, from, "n", 7)}))
	m, n := kit.Variable(t, to, "m", [2][2]float64{}), kit.Variable(t, to, "n", 0)
	kit.OK(t, variable.LoadWeights(t.Context(), path, variables{n, m}))
	holds(t, m, [][]float64{{1, 2}, {3, 4}})
	holds(t, n, 7)
}

func TestAFileThatDoesNotFitChangesNothingAndListsWhy(t *testing.T) {
	path, d := filepath.Join(t.TempDir(), "w"), kit.CPU(t, 0)
	named := func(name string, value any) *variable.Variable { return kit.Variable(t, d, name, value) }
	kit.OK(t, variable.SaveWeights(t.Context(), path, variables{named("good", 1), named("shape", kit.M), named("type", 1), named("extra", 1)}))
	good := named("good", 0)
	err := variable.LoadWeights(t.Context(), path, variables{good, named("shape", float32(0)), named("type", 0.0), named("missing", 0)})
	kit.Error(t, err, tensor.InvalidArgument, `"shape" is float32[2,2]`, `"type" is int64[]`, `lacks ["missing"]`, `takes ["extra"]`)
	holds(t, good, 0)
	kit.Error(t, variable.LoadWeights(t.Context(), path+"x", nil), tensor.NotFound)
	kit.Error(t, variable.SaveWeights(t.Context(), path, variables{good, named("good", 1)}), tensor.AlreadyExists, `"good"`)
}
