package main

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/tensor"
)

const (
	imageSide = 28
	classes   = 10
)

// sample is the start of Fashion-MNIST, by Zalando Research. Its licence is beside it.
//
//go:embed sample/*.gz
var sample embed.FS

// A dataFolder holds the four IDX files.
type dataFolder struct {
	files fs.FS
	path  string
}

// readFolder reads the given one, or the embedded sample if there is none.
func readFolder(path string) (training, test arrays, err error) {
	folder := dataFolder{os.DirFS(path), path}
	if path == "" {
		folder.path = "sample"
		folder.files, err = fs.Sub(sample, folder.path)
	}
	if err != nil {
		return training, test, err
	}
	if training, err = folder.examples("train"); err == nil {
		test, err = folder.examples("t10k")
	}
	return training, test, err
}

func (f dataFolder) examples(prefix string) (arrays, error) {
	images, imagesPath, err := f.read(prefix + "-images-idx3-ubyte")
	if err != nil {
		return arrays{}, err
	}
	shape := images.Shape()
	if images.DType() != tensor.Uint8 || len(shape) != 3 || shape[0] == 0 || shape[1] != imageSide || shape[2] != imageSide {
		return arrays{}, fmt.Errorf("%q holds %v%v, but the model takes one or more uint8 images of %dx%[4]d pixels",
			imagesPath, images.DType(), shape, imageSide)
	}
	labels, labelsPath, err := f.read(prefix + "-labels-idx1-ubyte")
	if err != nil {
		return arrays{}, err
	}
	if labels.DType() != tensor.Uint8 || !labels.Shape().Equal(shape[:1]) {
		return arrays{}, fmt.Errorf("%q holds %v%v, but the %d images of %q need one uint8 label each; use files of one data set",
			labelsPath, labels.DType(), labels.Shape(), shape[0], imagesPath)
	}
	if i := slices.IndexFunc(labels.Bytes(), func(label byte) bool { return label >= classes }); i >= 0 {
		return arrays{}, fmt.Errorf("%q gives example %d the label %d, but the model has the classes 0 to %d", labelsPath, i, labels.Bytes()[i], classes-1)
	}
	return arrays{path: f.path, byName: map[string]*tensor.Tensor{"image": images, "label": labels}, pixels: true}, nil
}

// read finds a file under any of the names that it is commonly given.
func (f dataFolder) read(name string) (t *tensor.Tensor, path string, err error) {
	dotted := strings.Replace(name, "-idx", ".idx", 1)
	for _, candidate := range []string{name, name + ".gz", dotted, dotted + ".gz"} {
		if info, err := fs.Stat(f.files, candidate); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
			continue
		}
		path = filepath.Join(f.path, candidate)
		file, err := f.files.Open(candidate)
		if err == nil {
			t, err = dataset.ReadIDX(file)
			_ = file.Close() // it was only read
		}
		if err != nil {
			return nil, path, fmt.Errorf("%q: %w", path, err)
		}
		return t, path, nil
	}
	return nil, "", fmt.Errorf("%q has no %s, gzipped or not; --data needs the four IDX files under their MNIST names", f.path, name)
}
