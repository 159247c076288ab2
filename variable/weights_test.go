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

func TestRenamingSkipsTensorsAndFollowsTies(t *testing.T) {
	d := kit.CPU(t, 0)
	only := func(names map[string]string) variable.LoadOption {
		return variable.WithRenaming(func(stored string) string { return names[stored] })
	}
	for _, path := range []string{"copies.safetensors", "tied.safetensors", "sharded"} {
		for _, stored := range []string{"embed.weight", "head.weight"} {
			w := kit.Variable(t, d, "w", [2][2]float32{})
			kit.OK(t, variable.LoadWeights(t.Context(), pytorch+path, variables{w}, only(map[string]string{stored: "w"})))
			holds(t, w, kit.M)
		}
	}
	err := variable.LoadWeights(t.Context(), pytorch+"copies.safetensors", nil, only(map[string]string{"scale": "w", "head.bias": "w"}))
	kit.Error(t, err, tensor.InvalidArgument, `"scale"`, `"head.bias"`, `renamed to "w"`)
}

func TestOnlyVariablesThatMayBeMissingAreLeftAsTheyAre(t *testing.T) {
	d, path := kit.Parallel(t, 2), fileOf(t, map[string]any{"a": 1})
	all := variables{kit.Variable(t, d, "a", 0), kit.Variable(t, d, "b", 2), kit.Variable(t, d, "c", 3, variable.WithValuePerDevice())}
	err := variable.LoadWeights(t.Context(), path, all, variable.WithMissingAllowed(func(name string) bool { return name == "c" }))
	kit.Error(t, err, tensor.InvalidArgument, `lacks ["b"]`)
	holds(t, all[0], 0)
	var missing []string
	kit.OK(t, variable.LoadWeights(t.Context(), path, all, variable.WithMissingAllowed(func(name string) bool {
		missing = append(missing, name)
		return true
	})))
	kit.Equal(t, missing, []string{"b", "c"})
	holds(t, all[0], 1)
	holds(t, all[1], 2)
}

func TestOpenWeightsGiveTensorsInAnyOrderUntilTheyAreClosed(t *testing.T) {
	weights := kit.Must(variable.OpenWeights(fileOf(t, map[string]any{"a": []float64{1, 2}, "b": 300})))
	kit.Equal(t, kit.Must(weights.Read("b", tensor.Int16)), kit.Must(tensor.From(int16(300))))
	kit.Error(t, weights.Check(), tensor.InvalidArgument, `takes ["a"]`)
	kit.Equal(t, kit.Must(weights.Read("a", tensor.Float32, 2)), kit.Must(tensor.From([]float32{1, 2})))
	kit.OK(t, weights.Check())
	_, err := weights.Read("b", tensor.Int8)
	kit.Error(t, err, tensor.InvalidArgument, "int8 cannot hold")
	weights.Close()
	_, err = weights.Read("b", tensor.Int16)
	kit.Error(t, err, tensor.InvalidArgument, "closed")
}

func TestRenamingsApplyInOrderAndShapeGoesByTheirResult(t *testing.T) {
	weights := kit.Must(variable.OpenWeights(fileOf(t, map[string]any{"a": []float64{1, 2}, "b": 300}),
		variable.WithRenaming(func(stored string) string { return map[string]string{"a": "c"}[stored] }),
		variable.WithRenaming(nil),
		variable.WithRenaming(func(name string) string { return "model." + name })))
	for name, want := range map[string]tensor.Shape{"model.c": {2}, "a": nil, "b": nil, "model.": nil} {
		shape, found := weights.Shape(name)
		kit.Equal(t, found, want != nil)
		kit.Equal(t, shape, want)
	}
	weights.Close()
	_, found := weights.Shape("model.c")
	kit.Equal(t, found, false)
}
