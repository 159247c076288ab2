package huggingface

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// companions are the files that go with a model, and that training leaves as they are.
var companions = []string{
	"generation_config.json", "preprocessor_config.json", "chat_template.jinja",
	"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
	"tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt",
}

// SaveAs writes a folder at path that transformers can load. It holds the variables as model.safetensors, which replaces any
// shards that were there; the config, with the variables' dtype; and copies of the tokenizer's and the generation files.
// The path may be the folder's own. Each file is replaced whole. On a device that spans processes, every process calls SaveAs
// and the first one writes.
//
// It refuses adapters, which transformers would drop: save the variables that [nn.Adapters.Merge] returns. It also refuses to
// replace the folder's own weights with only some of them.
func (f *Folder) SaveAs(ctx context.Context, path string, variables []*variable.Variable) error {
	switch {
	case f.isZero():
		return errNoFolder
	case ctx == nil || len(variables) == 0 || slices.Contains(variables, nil):
		return invalid.Argument("saving needs a context and variables, none of them nil")
	}
	processes := job.Processes(variables[0].Device())
	inFirst := func(write func() error) (err error) {
		if job.IsFirst(processes) {
			err = write()
		}
		return job.Agree(ctx, processes, job.Saved, "", err)
	}
	if err := inFirst(func() error { return f.prepare(path, variables) }); err != nil {
		return err
	}
	if err := variable.SaveWeights(ctx, filepath.Join(path, "model.safetensors"), variables); err != nil {
		return err
	}
	return inFirst(func() error {
		if err := removeShards(path); err != nil {
			return err
		}
		if err := f.copyCompanions(path); err != nil {
			return err
		}
		return f.writeConfig(path, floatType(variables))
	})
}

// prepare makes the folder, unless saving there would lose weights.
func (f *Folder) prepare(path string, variables []*variable.Variable) error {
	saved := map[string]bool{}
	for _, v := range variables {
		if strings.HasSuffix(v.Name(), "lora_A.weight") || strings.HasSuffix(v.Name(), "lora_B.weight") {
			return invalid.Argument("%q is part of an adapter, which transformers would drop; save the variables that Adapters.Merge returns, "+
				"or the adapters alone with variable.SaveWeights", v.Name())
		}
		saved[v.Name()] = true
	}
	if f.isAt(path) {
		for _, name := range f.storedNames() {
			if !saved[name] {
				return invalid.Argument("saving over %q would lose %q, for which there is no variable; give all of the model's, or another path", path, name)
			}
		}
	}
	if err := os.MkdirAll(path, 0o777); err != nil {
		return tensor.Errorf(tensor.FailedPrecondition, "cannot make the folder %q: %w", path, err)
	}
	return nil
}

func (f *Folder) isAt(path string) bool {
	own, ownErr := os.Stat(f.path)
	other, otherErr := os.Stat(path)
	return ownErr == nil && otherErr == nil && os.SameFile(own, other)
}

// storedNames lists the weights that a model takes from the folder. Files that do not open have none to lose.
func (f *Folder) storedNames() (names []string) {
	weights, err := variable.OpenWeights(f.path, variable.WithRenaming(func(name string) string {
		if f.unlessSpare(name) != "" {
			names = append(names, name)
		}
		return name
	}))
	if err != nil {
		return nil
	}
	weights.Close()
	return names
}

// removeShards removes the weights that were there before, as transformers does. A program that goes by their index would miss the new ones.
func removeShards(path string) error {
	for _, pattern := range []string{"model.safetensors.index.json", "model-?????-of-?????.safetensors"} {
		names, _ := fs.Glob(os.DirFS(path), pattern) // only a bad pattern fails
		for _, name := range names {
			if err := os.Remove(filepath.Join(path, name)); err != nil {
				return tensor.Errorf(tensor.FailedPrecondition, "the new weights are saved, but old ones lie beside them: %w", err)
			}
		}
	}
	return nil
}

func (f *Folder) copyCompanions(path string) error {
	for _, name := range companions {
		data, err := os.ReadFile(filepath.Join(f.path, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return tensorfile.Unreadable(err)
		}
		if err := writeFile(filepath.Join(path, name), data); err != nil {
			return err
		}
	}
	return nil
}

func (f *Folder) writeConfig(path string, dtype tensor.DType) error {
	var fields map[string]json.RawMessage
	if err := f.decode(&fields); err != nil {
		return err
	}
	for _, key := range []string{"torch_dtype", "dtype"} { // of versions 4 and 5
		fields[key] = json.RawMessage(`"` + dtype.String() + `"`)
	}
	text, _ := json.MarshalIndent(fields, "", "  ") // they have just been parsed
	return writeFile(filepath.Join(path, configName), text)
}

// floatType returns the type in which transformers is to load the variables, which rounds none of them.
func floatType(variables []*variable.Variable) tensor.DType {
	types := map[tensor.DType]bool{}
	for _, v := range variables {
		types[v.Type().DType] = true
	}
	switch {
	case types[tensor.Float64]:
		return tensor.Float64
	case types[tensor.Float32] || types[tensor.Float16] == types[tensor.BFloat16]:
		return tensor.Float32
	case types[tensor.Float16]:
		return tensor.Float16
	}
	return tensor.BFloat16
}

func writeFile(path string, data []byte) error {
	return atomicfile.Write(path, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}
