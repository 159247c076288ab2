package variable

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// Weights in several files, as transformers and huggingface_hub save them.

const weightsName, indexSuffix = "model.safetensors", ".index.json"

// An index says which file has each tensor.
type index struct {
	Metadata  map[string]any    `json:"metadata"`
	WeightMap map[string]string `json:"weight_map"`
}

func opener(path string) func() (io.ReadCloser, error) {
	return func() (io.ReadCloser, error) {
		file, err := os.Open(path)
		if os.IsNotExist(err) {
			return nil, os.ErrNotExist // the caller names the path
		}
		return file, err
	}
}

// readPath reads one file, an index and its files, or a folder that has either.
func (in *intake) readPath(path string) error {
	path, isIndex, err := locate(path)
	switch {
	case err != nil:
		return err
	case isIndex:
		return in.readIndexed(path)
	}
	_, name := filepath.Split(path)
	return in.readFile(name, func(name string) (io.ReadCloser, error) { return opener(beside(path, name))() })
}

// beside leaves the path's folder as it is spelled, since ".." after a link is not the folder before it.
func beside(path, name string) string {
	folder, _ := filepath.Split(path)
	return folder + name
}

// locate returns the file that a path stands for.
func locate(path string) (file string, isIndex bool, err error) {
	if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
		path, err = weightsIn(path)
		if err != nil {
			return "", false, err
		}
	}
	if target, err := filepath.EvalSymlinks(path); err == nil && stepsAmong([]string{filepath.Base(target)}) != nil {
		path = target // a link to a checkpoint, beside which its parts are
	}
	return path, strings.HasSuffix(path, ".json") && !isSafetensors(path), nil
}

// isSafetensors goes by the content, since SaveWeights takes any name.
func isSafetensors(path string) bool {
	_, err := headerOf(path)
	return err == nil
}

func headerOf(path string) (h tensorfile.Header, err error) {
	err = readWith(opener(path), func(r io.Reader) (err error) {
		h, err = tensorfile.ReadHeader(r)
		return err
	})
	return h, err
}

func weightsIn(folder string) (string, error) {
	for _, name := range []string{weightsName, weightsName + indexSuffix} {
		if _, err := os.Stat(filepath.Join(folder, name)); err == nil {
			return filepath.Join(folder, name), nil
		}
	}
	return "", invalid.Argument("it is a folder with no %s or %[1]s%s; name a file in it, or get its newest checkpoint with Checkpoints.Restore", weightsName, indexSuffix)
}

func readIndex(path string) (x index, err error) {
	err = readWith(opener(path), func(r io.Reader) error {
		text, err := io.ReadAll(io.LimitReader(r, tensorfile.MaxHeader))
		if err != nil {
			return tensorfile.Unreadable(err)
		}
		if err := tensorfile.CheckNoPointer(text); err != nil {
			return err
		}
		if err := json.Unmarshal(text, &x); err != nil {
			return invalid.Argument("the index cannot be read (%w); get a sound copy", err)
		}
		if x.WeightMap == nil {
			return invalid.Argument("it has no weight_map; name a safetensors file, or an index such as %s", weightsName+indexSuffix)
		}
		return nil
	})
	return x, err
}

// readHeaders reads an index, and has readHeader get the header of each file that it names.
func readHeaders(path string, readHeader func(path string) (tensorfile.Header, error)) (x index, files []*indexedFile, err error) {
	x, err = readIndex(path)
	if err != nil {
		return x, nil, err
	}
	for _, name := range slices.Compact(slices.Sorted(maps.Values(x.WeightMap))) {
		if !filepath.IsLocal(name) {
			return x, nil, invalid.Argument("the index names %q, which is not in its folder; put the files beside it", name)
		}
		s := &indexedFile{name: name, path: filepath.Join(filepath.Dir(path), name)}
		s.header, err = readHeader(s.path)
		if err != nil {
			return x, nil, fmt.Errorf("%q: %w", name, err)
		}
		files = append(files, s)
	}
	return x, files, nil
}

// readIndexed reads all the headers first, so that a misfit or a missing file is found before any data is read.
func (in *intake) readIndexed(path string) error {
	x, files, err := readHeaders(path, headerOf)
	if err != nil {
		return err
	}
	whole, homes, err := x.join(files)
	if err != nil {
		return err
	}
	chosen, err := in.Choose(whole)
	if err != nil {
		return err
	}
	for _, s := range files {
		s.intake, s.chosen = in, map[string]bool{}
		for _, e := range s.header.Entries {
			s.chosen[e.Name] = chosen[e.Name] && homes[e.Name] == s
		}
		if err := readWith(opener(s.path), s.read); err != nil {
			return fmt.Errorf("%q: %w", s.name, err)
		}
	}
	return nil
}

// join returns the header that one file of all the tensors would have, and where each is. If several files have one,
// the index decides.
func (x index) join(files []*indexedFile) (whole tensorfile.Header, homes map[string]*indexedFile, err error) {
	whole.Metadata, homes = map[string]string{}, map[string]*indexedFile{}
	for key, value := range x.Metadata {
		if text, ok := value.(string); ok {
			whole.Metadata[key] = text
		}
	}
	for _, s := range files {
		if _, isCheckpoint := s.header.Metadata[formatKey]; isCheckpoint {
			return whole, nil, invalid.Argument("the index names %q, which is a checkpoint; load that by itself", s.name)
		}
		maps.Copy(whole.Metadata, s.header.Metadata)
		for _, e := range s.header.Entries {
			if home, listed := x.WeightMap[e.Name]; listed && home != s.name {
				continue
			}
			if other := homes[e.Name]; other != nil {
				return whole, nil, invalid.Argument("both %q and %q have %q, and the index does not say which counts; add it to the weight_map", other.name, s.name, e.Name)
			}
			whole.Entries, homes[e.Name] = append(whole.Entries, e), s
		}
	}
	for _, name := range slices.Sorted(maps.Keys(x.WeightMap)) {
		if homes[name] == nil && homes[whole.Metadata[name]] == nil {
			return whole, nil, invalid.Argument("the index says that %q has %q, but it does not; get the files of one save", x.WeightMap[name], name)
		}
	}
	return whole, homes, nil
}

// An indexedFile is one of the files. It is a [tensorfile.Chooser] whose choice has been made.
type indexedFile struct {
	*intake
	name, path string
	header     tensorfile.Header
	chosen     map[string]bool
}

func (s *indexedFile) read(r io.Reader) error { return tensorfile.ReadChosen(r, false, formatKey, s) }

func (s *indexedFile) Choose(h tensorfile.Header) (map[string]bool, error) {
	if !reflect.DeepEqual(h.Entries, s.header.Entries) {
		return nil, tensor.Errorf(tensor.Aborted, "the file was replaced while it was being read; load it again")
	}
	return s.chosen, nil
}
