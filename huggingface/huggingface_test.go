package huggingface_test

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/huggingface"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type (
	tensors = map[string]*tensor.Tensor
	files   = map[string]string
)

func folderOf(t *testing.T, content files) string {
	path := t.TempDir()
	for name, text := range content {
		kit.OK(t, os.WriteFile(filepath.Join(path, name), []byte(text), 0o600))
	}
	return path
}

func open(t *testing.T, config string, weights tensors) *huggingface.Folder {
	path := folderOf(t, files{"config.json": config, "model.safetensors": string(kit.Safetensors(weights))})
	return kit.Must(huggingface.Open(path, new(any)))
}

func vector(t *testing.T, dtype tensor.DType, values ...float32) *tensor.Tensor {
	return kit.Must(ops.Eval(t.Context(), kit.CPU(t, 0), func(s *ops.Scope) ops.Handle { return ops.Cast(s, ops.Const(s, values), dtype) }))
}

func pair(b *nn.Builder) *variable.Variable { return b.Parameter("w", nil, 2) }

func TestOpenKeepsTheDefaultsThatTheFileLacks(t *testing.T) {
	config := struct{ Width, Depth, Heads int }{1, 2, 3}
	_, err := huggingface.Open(folderOf(t, files{"config.json": "\ufeff" + `{"model_type": "b", "width": 7, "heads": null}`}), &config, "a", "b")
	kit.OK(t, err)
	kit.Equal(t, []int{config.Width, config.Depth, config.Heads}, []int{7, 2, 3})
}

func TestOpenRefusesByName(t *testing.T) {
	for config, words := range map[string]string{
		`{"model_type": "c"}`:                            `"c"; only a or b`,
		`{"model_type": "a", "quantization_config": {}}`: "quantization_config",
		`{"model_type": "a", "width": "wide"}`:           "int",
		`{"model_type": `:                                "JSON",
		`null`:                                           "object",
	} {
		_, err := huggingface.Open(folderOf(t, files{"config.json": config}), &struct{ Width int }{}, "a", "b")
		kit.Error(t, err, tensor.InvalidArgument, "config.json", words)
	}
	_, err := huggingface.Open(t.TempDir(), new(any))
	kit.Error(t, err, tensor.NotFound, "Hugging Face folder", "config.json")
	path := folderOf(t, files{"config.json": "{}"})
	_, err = huggingface.Open(filepath.Join(path, "config.json"), new(any))
	kit.Error(t, err, tensor.InvalidArgument, "is a file")
	_, err = huggingface.Open(path, nil)
	kit.Error(t, err, tensor.InvalidArgument, "nil")
}

func TestWeightsThatGitLFSHasNotFetchedAreNamed(t *testing.T) {
	for _, name := range []string{"model.safetensors", "model.safetensors.index.json"} {
		path := folderOf(t, files{"config.json": "{}", name: kit.LFSPointer})
		folder, err := huggingface.Open(path, new(any))
		kit.OK(t, err)
		_, _, err = huggingface.Load(t.Context(), cpu.New(0), 0, folder, pair)
		kit.Error(t, err, tensor.DataLoss, path, "git lfs pull")
	}
}

func TestRotaryReadsBothVersions(t *testing.T) {
	const llama3 = `"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4`
	const original = `"original_max_position_embeddings"`
	stretched := func(context int) *nn.Rotary { return nn.NewRotary(16, 50).Stretched(8, 1, 4, context) }
	for config, want := range map[string]*nn.Rotary{
		`{}`: nn.NewRotary(16, 50),
		`{"rope_theta": 9, "rope_scaling": null}`:                                         nn.NewRotary(16, 9),
		`{"rope_theta": 9, "rope_parameters": {"rope_theta": 7}}`:                         nn.NewRotary(16, 7),
		`{"rope_scaling": {` + llama3 + `}}`:                                              stretched(64),
		`{"rope_scaling": {` + llama3 + `}, "max_position_embeddings": 48}`:               stretched(48),
		`{"rope_parameters": {` + llama3 + `, ` + original + `: 32}}`:                     stretched(32),
		`{"rope_scaling": {` + llama3 + `}, ` + original + `: 20}`:                        stretched(20),
		`{"rope_scaling": {` + llama3 + `, ` + original + `: 32}, ` + original + `: 20}`:  stretched(20),
		`{"rope_scaling": {` + llama3 + `}, "rope_parameters": {"rope_type": "default"}}`: stretched(64),
	} {
		t.Run(config, func(t *testing.T) { kit.Equal(t, kit.Must(open(t, config, nil).Rotary(16, 50, 64)), want) })
	}
}

func TestRotaryRefusesByName(t *testing.T) {
	for config, words := range map[string]string{
		`{"rope_scaling": {"type": "linear"}}`:                       "linear",
		`{"rope_parameters": {"rope_type": "yarn"}}`:                 "yarn",
		`{"rope_scaling": {"rope_type": "llama3"}}`:                  "low_freq_factor",
		`{"partial_rotary_factor": 0.5}`:                             "partial_rotary_factor",
		`{"rope_parameters": {"partial_rotary_factor": 0.5}}`:        "partial_rotary_factor",
		`{"rope_parameters": {"full_attention": {"rope_theta": 9}}}`: "each type of layer",
		`{"rope_theta": 0}`:                                          "rope_theta",
		`{"rope_theta": "high"}`:                                     "rope_theta",
	} {
		_, err := open(t, config, nil).Rotary(16, 50, 64)
		kit.Error(t, err, tensor.InvalidArgument, "config.json", words)
	}
	for _, size := range []int{-2, 0, 3, 1 << 30} {
		_, err := open(t, "{}", nil).Rotary(size, 50, 64)
		kit.Error(t, err, tensor.InvalidArgument, "head_dim")
	}
}

func TestLoadSkipsOldBuffersAndThenRenames(t *testing.T) {
	w, other := vector(t, tensor.Float32, 1, 2), vector(t, tensor.Float32, 3)
	stored := tensors{"bert.w": w, "bert.0.rotary_emb.inv_freq": other, "position_ids": other}
	bare := variable.WithRenaming(func(name string) string { return strings.TrimPrefix(name, "bert.") })
	loaded, _, err := huggingface.Load(t.Context(), cpu.New(0), 0, open(t, "{}", stored), pair, bare)
	kit.OK(t, err)
	kit.Equal(t, kit.Must(ops.Eval(t.Context(), nil, loaded.Read)), w, testutil.Tensors())

	stored["my_position_ids"] = other
	_, _, err = huggingface.Load(t.Context(), cpu.New(0), 0, open(t, "{}", stored), pair, bare)
	kit.Error(t, err, tensor.InvalidArgument, "my_position_ids")
}

func TestATiedWeightMayBeStoredOnlyAsACopy(t *testing.T) {
	w := vector(t, tensor.Float32, 1, 2)
	load := func(stored tensors) error {
		f := open(t, "{}", stored)
		f.Tie("head", "w")
		_, _, err := huggingface.Load(t.Context(), cpu.New(0), 0, f, pair)
		return err
	}
	kit.OK(t, load(tensors{"w": w}))
	kit.OK(t, load(tensors{"w": w, "head": vector(t, tensor.BFloat16, 1, 2)}))
	kit.Error(t, load(tensors{"w": w, "head": vector(t, tensor.Float32, 1, 3)}), tensor.InvalidArgument, "head differs from w", "tie_word_embeddings")
	kit.Error(t, load(tensors{"w": w, "head": vector(t, tensor.Float32, 1)}), tensor.InvalidArgument, "float32[1]")
	kit.Error(t, load(tensors{"head": w}), tensor.InvalidArgument, `lacks ["w"]`)
}

func configIn(t *testing.T, path string) (fields map[string]json.RawMessage) {
	kit.OK(t, json.Unmarshal(kit.Must(os.ReadFile(filepath.Join(path, "config.json"))), &fields))
	return fields
}

func TestSaveAsLeavesTheNewWeightsAndTheCompanions(t *testing.T) {
	original := folderOf(t, files{
		"config.json": `{"seed": 12345678901234567891, "torch_dtype": "bfloat16"}`, "vocab.txt": "words", "README.md": "",
		"model.safetensors.index.json": "", "model-00001-of-00001.safetensors": "",
	})
	f, w := kit.Must(huggingface.Open(original, new(any))), vector(t, tensor.Float32, 1, 2)
	variables := []*variable.Variable{kit.Variable(t, kit.CPU(t, 0), "w", w)}
	for path, names := range map[string][]string{
		filepath.Join(t.TempDir(), "new", "folder"): {"config.json", "model.safetensors", "vocab.txt"},
		original: {"README.md", "config.json", "model.safetensors", "vocab.txt"},
	} {
		kit.OK(t, f.SaveAs(t.Context(), path, variables))
		kit.Equal(t, kit.Must(fs.Glob(os.DirFS(path), "*")), names)
		kit.Equal(t, string(kit.Must(os.ReadFile(filepath.Join(path, "vocab.txt")))), "words")
		kit.Equal(t, kit.Must(dataset.ReadFile(filepath.Join(path, "model.safetensors"), dataset.ReadSafetensors)), tensors{"w": w}, testutil.Tensors())
		kit.Equal(t, configIn(t, path), map[string]json.RawMessage{
			"seed": []byte("12345678901234567891"), "torch_dtype": []byte(`"float32"`), "dtype": []byte(`"float32"`),
		})
	}
	kit.Error(t, f.SaveAs(t.Context(), filepath.Join(original, "vocab.txt"), variables), tensor.FailedPrecondition, "vocab.txt")
}

func TestSaveAsLosesNoWeightInSilence(t *testing.T) {
	w := vector(t, tensor.Float32, 1, 2)
	stored := string(kit.Safetensors(tensors{"w": w, "v": w, "head": w, "rotary_emb.inv_freq": w}))
	path := folderOf(t, files{"config.json": "{}", "model.safetensors": stored})
	f, d := kit.Must(huggingface.Open(path, new(any))), kit.CPU(t, 0)
	f.Tie("head", "w")
	all := []*variable.Variable{kit.Variable(t, d, "w", w), kit.Variable(t, d, "v", w), kit.Variable(t, d, "v.lora_A.weight", w)}
	kit.Error(t, f.SaveAs(t.Context(), t.TempDir(), all), tensor.InvalidArgument, "v.lora_A.weight", "Merge")
	kit.Error(t, f.SaveAs(t.Context(), path+"/.", all[:1]), tensor.InvalidArgument, `lose "v"`)
	kit.Equal(t, string(kit.Must(os.ReadFile(filepath.Join(path, "model.safetensors")))), stored)
	kit.OK(t, f.SaveAs(t.Context(), t.TempDir(), all[:1]))
	kit.OK(t, f.SaveAs(t.Context(), path, all[:2]))
}

func TestTheSavedTypeRoundsNoWeight(t *testing.T) {
	f, d := open(t, "{}", nil), kit.CPU(t, 0)
	for types, want := range map[[2]tensor.DType]string{
		{tensor.BFloat16, tensor.Int64}: "bfloat16", {tensor.Float16, tensor.Float16}: "float16", {tensor.Float16, tensor.BFloat16}: "float32",
		{tensor.BFloat16, tensor.Float32}: "float32", {tensor.Float32, tensor.Float64}: "float64",
	} {
		path := t.TempDir()
		kit.OK(t, f.SaveAs(t.Context(), path, []*variable.Variable{
			kit.Variable(t, d, "a", vector(t, types[0], 1)), kit.Variable(t, d, "b", vector(t, types[1], 1)),
		}))
		kit.Equal(t, string(configIn(t, path)["dtype"]), `"`+want+`"`)
	}
}

func TestProcessesFailTogetherAndTheFirstSaves(t *testing.T) {
	w := vector(t, tensor.Float32, 1, 2)
	sound, untied := open(t, "{}", tensors{"w": w}), open(t, "{}", tensors{"w": w, "head": vector(t, tensor.Float32, 1, 3)})
	untied.Tie("head", "w")
	paths := []string{t.TempDir(), t.TempDir()}
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		for rank, transport := range testutil.MemoryTransports(2) {
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1)))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				_, _, err := huggingface.Load(t.Context(), d, 0, []*huggingface.Folder{sound, untied}[rank], pair)
				kit.Error(t, err, tensor.InvalidArgument, "tie_word_embeddings")
				_, variables, err := huggingface.Load(t.Context(), d, 0, sound, pair)
				if err == nil {
					err = sound.SaveAs(t.Context(), paths[rank], variables)
				}
				if err != nil {
					t.Errorf("rank %d: %v", rank, err)
				}
				kit.Error(t, sound.SaveAs(t.Context(), filepath.Join(paths[rank], "config.json"), variables), tensor.FailedPrecondition, paths[0])
			})
		}
		processes.Wait()
	})
	kit.Equal(t, kit.Must(fs.Glob(os.DirFS(paths[0]), "*")), []string{"config.json", "model.safetensors"})
	kit.Equal(t, len(kit.Must(os.ReadDir(paths[1]))), 0)
}

func TestNilArgumentsAreRefused(t *testing.T) {
	for _, f := range []*huggingface.Folder{nil, {}} {
		f.Tie("a", "b")
		_, err := f.Rotary(2, 1, 1)
		kit.Error(t, err, tensor.InvalidArgument, "huggingface.Open")
		_, _, err = huggingface.Load(t.Context(), cpu.New(0), 0, f, pair)
		kit.Error(t, err, tensor.InvalidArgument, "huggingface.Open")
		kit.Error(t, f.SaveAs(t.Context(), t.TempDir(), nil), tensor.InvalidArgument, "huggingface.Open")
	}
	f := open(t, "{}", tensors{"w": vector(t, tensor.Float32, 1, 2)})
	_, _, err := huggingface.Load(t.Context(), nil, 0, f, pair)
	kit.Error(t, err, tensor.InvalidArgument, "device")
	for _, variables := range [][]*variable.Variable{nil, {nil}, {{}}} {
		kit.Error(t, f.SaveAs(t.Context(), t.TempDir(), variables), tensor.InvalidArgument, "variable")
	}
}

func TestAConfigThatIsNoPointerIsNotBlamedOnTheFile(t *testing.T) {
	for _, config := range []any{nil, struct{}{}, (*struct{})(nil)} {
		_, err := huggingface.Open("../examples/llama/testdata/tied", config)
		kit.Error(t, err, tensor.InvalidArgument, "the address of a struct")
	}
}
