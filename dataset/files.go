package dataset

import (
	"fmt"
	"io"
	"os"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// A ReadOption adjusts a file reader.
//
// All readers take a file that is gzipped or not, whatever its name. A truncated or damaged one is DataLoss. If the
// reader itself fails, as when a download is cut, the error is Unavailable unless it has a code of its own. Memory
// grows with the data that arrives, so a header that claims more than the file holds costs nothing.
type ReadOption func(*reading)

type reading struct {
	limit int64
	names []string
	skip  func(name string, why error)
}

// WithLimit sets the most bytes that a file's tensors may take together. A file that claims more is
// ResourceExhausted at once. The default is a third of the memory of the machine, or of the container.
func WithLimit(bytes int64) ReadOption { return func(r *reading) { r.limit = bytes } }

// WithOnly has [ReadNPZ] and [ReadSafetensors] read just the named tensors, which must be there. The
// others may be of any type.
func WithOnly(names ...string) ReadOption {
	return func(r *reading) { r.names = append(r.names, names...) }
}

// WithSkipping has [ReadNPZ] leave out the arrays that no tensor can hold, such as those of strings, dates or objects, and
// call skip for each. It does not apply to an array that [WithOnly] names.
func WithSkipping(skip func(name string, why error)) ReadOption {
	return func(r *reading) { r.skip = skip }
}

func readingOf(options []ReadOption) reading {
	r := reading{limit: tensorfile.DefaultLimit()}
	option.Apply(&r, options)
	return r
}

// ReadFile reads the file at path with one of the other readers, as in ReadFile("tokens.npy", ReadNPY). Its errors name the file.
func ReadFile[T any](path string, read func(io.Reader, ...ReadOption) (T, error), options ...ReadOption) (T, error) {
	var none T
	if read == nil {
		return none, invalid.Argument("reading %q needs a reader, such as dataset.ReadNPY", path)
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return none, invalid.Argument("%q is a folder; name a file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return none, tensorfile.Unreadable(err)
	}
	defer file.Close() //nolint:errcheck // it was only read
	content, err := read(file, options...)
	if err != nil {
		return none, fmt.Errorf("%s: %w", path, err)
	}
	return content, nil
}

// ReadIDX reads a tensor in the IDX format of MNIST.
func ReadIDX(r io.Reader, options ...ReadOption) (*tensor.Tensor, error) {
	return tensorfile.ReadIDX(r, readingOf(options).limit)
}

// ReadNPY reads an array of bools, integers or floats as numpy.save writes it, in either byte order and either C or
// Fortran order. Unless it is gzipped, whatever follows the array stays in r, so that arrays that were saved one after
// another can be read in turn.
func ReadNPY(r io.Reader, options ...ReadOption) (*tensor.Tensor, error) {
	return tensorfile.ReadNPY(r, readingOf(options).limit)
}

// ReadNPZ reads the arrays of numpy.savez or numpy.savez_compressed, by name, and leaves out members that are no
// arrays. Unless r is a file or otherwise allows random access, the archive is first read into memory, and the limit
// holds for it too.
func ReadNPZ(r io.Reader, options ...ReadOption) (map[string]*tensor.Tensor, error) {
	chosen := readingOf(options)
	return tensorfile.ReadNPZ(r, unzip, chosen.limit, chosen.skip, chosen.names...)
}

// ReadSafetensors reads the tensors of a safetensors file, by name.
func ReadSafetensors(r io.Reader, options ...ReadOption) (map[string]*tensor.Tensor, error) {
	chosen := readingOf(options)
	return tensorfile.ReadSafetensors(r, chosen.limit, chosen.names...)
}
