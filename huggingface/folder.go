// Package huggingface reads and writes the folders in which transformers keeps a model: its config.json, its weights as
// safetensors, and the files that go with them. The model itself is yours to define, with the names that transformers gives
// its parameters.
package huggingface

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
)

const configName = "config.json"

// A Folder is a model as transformers 4 or 5 saves it. It holds no file open.
type Folder struct {
	path   string
	config []byte            // the text of config.json, which is an object
	ties   map[string]string // the original of each tied weight
}

var errNoFolder = invalid.Argument("the folder is nil or zero; get one from huggingface.Open")

// Open reads the config.json of the folder at path into config, as [json.Unmarshal] does. A field that the file lacks keeps its
// value, so set the model's defaults first. Open refuses a quantized model. If modelTypes are given, it also refuses a model
// whose model_type is not among them.
func Open(path string, config any, modelTypes ...string) (*Folder, error) {
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		return nil, invalid.Argument("%q is a file; give the Hugging Face folder, which has %s in it", path, configName)
	}
	text, err := os.ReadFile(filepath.Join(path, configName))
	if err != nil {
		return nil, fmt.Errorf("%q must be a Hugging Face folder: %w", path, tensorfile.Unreadable(err))
	}
	f := &Folder{path: path, config: bytes.TrimPrefix(text, []byte("\ufeff")), ties: map[string]string{}}
	var common *struct {
		Type         string `json:"model_type"`
		Quantization any    `json:"quantization_config"`
	}
	switch err := f.decode(&common); {
	case err != nil:
		return nil, err
	case common == nil:
		return nil, f.refuse("it is null; it must be an object")
	case len(modelTypes) > 0 && !slices.Contains(modelTypes, common.Type):
		return nil, f.refuse("model_type is %q; only %s is supported", common.Type, strings.Join(modelTypes, " or "))
	case common.Quantization != nil:
		return nil, f.refuse("it has a quantization_config; use a model that is not quantized")
	}
	if err := f.decode(config); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Folder) isZero() bool { return f == nil || f.config == nil }

func (f *Folder) decode(config any) error {
	err := json.Unmarshal(f.config, config)
	if misuse, ok := errors.AsType[*json.InvalidUnmarshalError](err); ok {
		return invalid.Argument("cannot read %s into a config of type %v; pass the address of a struct", configName, misuse.Type)
	}
	if err != nil {
		return f.refuse("%w", err)
	}
	return nil
}

// refuse returns an error about config.json.
func (f *Folder) refuse(format string, args ...any) error {
	return fmt.Errorf("%s: %w", filepath.Join(f.path, configName), invalid.Argument(format, args...))
}
