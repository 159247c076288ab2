package variable_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// The files are PyTorch's, from make.py in their folder.
const pytorch = "testdata/pytorch/"

// tiedModel is that of make.py, with its shared layer under the given names.
func tiedModel(t *testing.T, shared ...string) (all variables, byName map[string]*variable.Variable) {
	_, all, err := nn.Build(t.Context(), kit.Parallel(t, 2), 0, func(b *nn.Builder) any {
		for _, name := range shared {
			nn.NewDense(b, name, 2, 2)
		}
		b.Parameter("scale", nil)
		return nn.NewBatchNorm(b, "norm", 2)
	})
	kit.OK(t, err)
	kit.Destroy(t, all...)
	byName = map[string]*variable.Variable{}
	for _, v := range all {
		byName[v.Name()] = v
	}
	return all, byName
}

func TestWhatPyTorchLoadsStrictlyIsLoaded(t *testing.T) {
	for path, batches := range map[string]int{
		"copies.safetensors": 7, "bfloat16.safetensors": 7, "int16.safetensors": 7, "float8_e4m3fn.safetensors": 7, "old.safetensors": 0,
		"tied.safetensors": 7, "sharded": 7, "sharded/model.safetensors.index.json": 7,
	} {
		t.Run(path, func(t *testing.T) {
			for _, shared := range [][]string{{"embed"}, {"head"}, {"embed", "head"}} {
				all, byName := tiedModel(t, shared...)
				kit.OK(t, variable.LoadWeights(t.Context(), pytorch+path, all))
				for _, name := range shared {
					holds(t, byName[name+".weight"], kit.M)
					holds(t, byName[name+".bias"], []float32{0, 0})
				}
				holds(t, byName["scale"], float32(3))
				holds(t, byName["norm.running_mean"], []float32{5, 5})
				holds(t, byName["norm.num_batches_tracked"], batches)
			}
		})
	}
}

func fileOf(t *testing.T, values map[string]any) string {
	tensors, path := map[string]*tensor.Tensor{}, filepath.Join(t.TempDir(), "weights")
	for name, value := range values {
		tensors[name] = kit.Must(tensor.From(value))
	}
	kit.OK(t, os.WriteFile(path, kit.Safetensors(tensors), 0o600))
	return path
}

func TestALayerThatIsOnlyLikeAnotherIsNotTakenForTied(t *testing.T) {
	d := kit.CPU(t, 0)
	all := variables{kit.Variable(t, d, "a.weight", []float32{7, 7}), kit.Variable(t, d, "a.bias", []float32{7, 7})}
	for _, weights := range [][2][]float32{{{1, 2}, {1, 3}}, {{1, 1}, {1, 1}}} {
		path := fileOf(t, map[string]any{"a.weight": weights[0], "b.weight": weights[1], "a.bias": []float32{0, 0}, "b.bias": []float32{0, 0}})
		kit.Error(t, variable.LoadWeights(t.Context(), path, all), tensor.InvalidArgument, `no variable takes ["b.bias" "b.weight"]`)
		holds(t, all[0], []float32{7, 7})
	}
}

func TestAnIntegerTakesOnlyValuesThatItCanHold(t *testing.T) {
	v := kit.Variable(t, kit.CPU(t, 0), "v", make([]int8, 600))
	for _, last := range []float64{1.5, 200, math.NaN(), -3} {
		err := variable.LoadWeights(t.Context(), fileOf(t, map[string]any{"v": append(make([]float64, 599), last)}), variables{v})
		if last == -3 {
			kit.OK(t, err)
		} else {
			kit.Error(t, err, tensor.InvalidArgument, `"v"`, "int8 cannot hold")
		}
	}
	kit.Error(t, variable.LoadWeights(t.Context(), fileOf(t, map[string]any{"v": slices.Repeat([]uint8{200}, 600)}), variables{v}), tensor.InvalidArgument)
	holds(t, v, append(make([]int8, 599), -3))
}

func TestEveryEightBitFloatIsWidenedAsByPyTorchAndOtherTypesAreSkipped(t *testing.T) {
	path, d := pytorch+"foreign.safetensors", kit.CPU(t, 0)
	content := kit.Must(os.ReadFile(path))
	for name := range strings.FieldsSeq("e4m3fn e5m2 e4m3fnuz e5m2fnuz e8m0fnu") {
		v := kit.Variable(t, d, name, make([]float32, 256))
		kit.OK(t, variable.LoadWeights(t.Context(), path, variables{v}, variable.WithOthersIgnored()))
		widened := kit.Must(dataset.ReadSafetensors(bytes.NewReader(content), dataset.WithOnly(name+" widened")))[name+" widened"]
		want := kit.Must(tensor.View[float32](widened))
		for b, got := range kit.Must(tensor.View[float32](kit.Must(ops.Eval(t.Context(), nil, v.Read)))) {
			if math.Float32bits(got) != math.Float32bits(want[b]) && !(math.IsNaN(float64(got)) && math.IsNaN(float64(want[b]))) {
				t.Errorf("%s %#x is %v, want %v", name, b, got, want[b])
			}
		}
	}
	err := variable.LoadWeights(t.Context(), path, variables{kit.Variable(t, d, "complex", []float32{0})}, variable.WithOthersIgnored())
	kit.Error(t, err, tensor.InvalidArgument, `"complex" is C64[1]`)
}

func TestAnIndexWhoseFilesDoNotFitChangesNothing(t *testing.T) {
	const index, last = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
	rewrite := func(name string, change func([]byte) []byte) func(string) error {
		return func(folder string) error {
			path := filepath.Join(folder, name)
			return os.WriteFile(path, change(kit.Must(os.ReadFile(path))), 0o600)
		}
	}
	replace := func(old, with string) func(string) error {
		return rewrite(index, func(text []byte) []byte { return bytes.ReplaceAll(text, []byte(old), []byte(with)) })
	}
	for _, c := range []struct {
		spoil func(folder string) error
		code  tensor.Code
		words string
	}{
		{func(folder string) error { return os.Remove(filepath.Join(folder, last)) }, tensor.NotFound, last},
		{rewrite(last, func(data []byte) []byte { return data[:len(data)-1] }), tensor.DataLoss, last},
		{rewrite(index, func(data []byte) []byte { return data[:len(data)/2] }), tensor.InvalidArgument, "index cannot be read"},
		{replace(last, "../"+last), tensor.InvalidArgument, "not in its folder"},
		{replace(`"scale"`, `"shift"`), tensor.InvalidArgument, `has "shift", but it does not`},
		{replace("weight_map", "config"), tensor.InvalidArgument, "no weight_map"},
	} {
		folder := t.TempDir()
		kit.OK(t, os.CopyFS(folder, os.DirFS(pytorch+"sharded")))
		kit.OK(t, c.spoil(folder))
		all, byName := tiedModel(t, "embed")
		kit.Error(t, variable.LoadWeights(t.Context(), folder, all), c.code, c.words)
		holds(t, byName["scale"], float32(0))
	}
	all, _ := tiedModel(t, "other")
	kit.Error(t, variable.LoadWeights(t.Context(), pytorch+"sharded", all), tensor.InvalidArgument, `lacks ["other.weight" "other.bias"]`)
}

func TestWeightsAndCheckpointsSayThatTheyHavePyTorchsLayouts(t *testing.T) {
	folder, p := t.TempDir(), newPair(t, kit.CPU(t, 0))
	kit.OK(t, variable.SaveWeights(t.Context(), filepath.Join(folder, "weights.json"), p))
	kit.OK(t, p.save(t, variable.NewCheckpoints(variable.Folder(folder)), 1))
	for _, name := range []string{"weights.json", nameOf(1)} {
		var header struct {
			Metadata map[string]string `json:"__metadata__"`
		}
		content := kit.Must(os.ReadFile(filepath.Join(folder, name)))
		kit.OK(t, json.Unmarshal(content[8:][:binary.LittleEndian.Uint64(content)], &header))
		kit.Equal(t, header.Metadata["format"], "pt")
		kit.OK(t, variable.LoadWeights(t.Context(), filepath.Join(folder, name), p))
	}
}
