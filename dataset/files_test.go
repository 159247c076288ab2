package dataset_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// The files are NumPy's, from bench/fixtures.py.
func fixture(name string) []byte { return kit.Must(os.ReadFile("testdata/" + name)) }

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	kit.Must(w.Write(data))
	kit.Must(0, w.Close())
	return out.Bytes()
}

func readers(data []byte) []io.Reader {
	return []io.Reader{bytes.NewReader(data), iotest.OneByteReader(bytes.NewReader(data)), bytes.NewReader(gzipped(data))}
}

func cube(t *testing.T, dtype tensor.DType) *tensor.Tensor {
	return kit.Must(ops.Eval(t.Context(), kit.CPU(t, 0), func(s *ops.Scope) ops.Handle {
		return ops.Cast(s, ops.Reshape(s, ops.Iota(s, 24), 2, 3, 4), dtype)
	}))
}

func TestWhatNumPyWritesIsRead(t *testing.T) {
	t.Parallel()
	for version := 1; version <= 3; version++ {
		for _, r := range readers(fixture(fmt.Sprintf("version%d.npy", version))) {
			kit.Equal(t, kit.Must(dataset.ReadNPY(r)), cube(t, tensor.Float32))
		}
	}
	want := map[string]*tensor.Tensor{"big-endian": cube(t, tensor.Float64), "fortran": cube(t, tensor.Int16)}
	for i, code := range strings.Fields("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 - f4 f8") {
		want[code] = cube(t, tensor.DType(i+1))
	}
	delete(want, "-")
	for _, r := range readers(fixture("compressed.npz")) {
		kit.Equal(t, kit.Must(dataset.ReadNPZ(r)), want)
	}
	kit.Equal(t, kit.Must(dataset.ReadNPZ(bytes.NewReader(fixture("stored.npz")))),
		map[string]*tensor.Tensor{"scalar": tensor.Scalar[float32](2.5), "empty": kit.Must(tensor.Zeros(tensor.Float64, 0, 3))})
}

func errorOf[T any](read func(io.Reader, ...dataset.ReadOption) (T, error), data []byte, options ...dataset.ReadOption) error {
	_, err := read(bytes.NewReader(data), options...)
	return err
}

func TestBadNumPyFilesAreExplained(t *testing.T) {
	t.Parallel()
	array, archive := fixture("version2.npy"), fixture("stored.npz")
	for n := range array {
		kit.Error(t, errorOf(dataset.ReadNPY, array[:n]), tensor.DataLoss, fmt.Sprint("found ", n))
	}
	kit.Error(t, errorOf(dataset.ReadNPY, array[:200]), tensor.DataLoss, "expected 224 bytes")
	for n := range archive {
		kit.Error(t, errorOf(dataset.ReadNPZ, archive[:n]), tensor.DataLoss, fmt.Sprint(n, " bytes found"))
	}
	kit.Error(t, errorOf(dataset.ReadNPZ, bytes.Replace(archive, []byte{0, 0, 0x20, 0x40}, []byte{1, 0, 0x20, 0x40}, 1)), tensor.DataLoss, `"scalar"`)
	kit.Error(t, errorOf(dataset.ReadNPY, fixture("objects.npy")), tensor.InvalidArgument, `"O"`, "astype")
	kit.Error(t, errorOf(dataset.ReadNPY, fixture("records.npy")), tensor.InvalidArgument, "record")
	kit.Error(t, errorOf(dataset.ReadNPY, archive), tensor.InvalidArgument, "ReadNPZ")
	kit.Error(t, errorOf(dataset.ReadNPZ, array), tensor.InvalidArgument, "ReadNPY")
	kit.Error(t, errorOf(dataset.ReadNPY, array, dataset.WithLimit(95)), tensor.ResourceExhausted, "95 bytes")
	kit.Error(t, errorOf(dataset.ReadNPZ, fixture("compressed.npz"), dataset.WithLimit(500)), tensor.ResourceExhausted)
	kit.OK(t, errorOf(dataset.ReadNPZ, fixture("compressed.npz"), dataset.WithLimit(96), dataset.WithOnly("f4")))
	kit.Error(t, errorOf(dataset.ReadNPZ, archive, dataset.WithOnly("x")), tensor.NotFound, `"scalar"`)
	long := kit.Safetensors(map[string]*tensor.Tensor{strings.Repeat("a", 1<<16): tensor.Scalar(1.0), "b": tensor.Scalar(true)})
	kit.Error(t, errorOf(dataset.ReadSafetensors, long, dataset.WithLimit(1<<20)), tensor.ResourceExhausted, "header")
	kit.Equal(t, kit.Must(dataset.ReadSafetensors(bytes.NewReader(long), dataset.WithOnly("b"))), map[string]*tensor.Tensor{"b": tensor.Scalar(true)})
	huge := bytes.Replace(array, []byte("(2, 3, 4), }            "), []byte("(2000000000000, 3, 4), }"), 1)
	kit.Error(t, errorOf(dataset.ReadNPY, huge), tensor.DataLoss, "expected 96000000000128 bytes, found 224")
}

func TestAGitLFSPointerIsNamedByEveryReader(t *testing.T) {
	t.Parallel()
	pointer := []byte(kit.LFSPointer)
	for _, err := range []error{
		errorOf(dataset.ReadIDX, pointer), errorOf(dataset.ReadNPY, pointer), errorOf(dataset.ReadNPZ, pointer), errorOf(dataset.ReadSafetensors, pointer),
	} {
		kit.Error(t, err, tensor.DataLoss, "git lfs pull")
	}
}

func FuzzReaders(f *testing.F) {
	for _, name := range []string{"version1.npy", "version3.npy", "stored.npz", "compressed.npz"} {
		f.Add(fixture(name))
	}
	idx := []byte{0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 1, 2, 3, 4}
	f.Add(idx)
	f.Add(gzipped(idx))
	f.Add([]byte("\x36\x00\x00\x00\x00\x00\x00\x00" + `{"a":{"dtype":"F16","shape":[1],"data_offsets":[0,2]}}12`))
	f.Fuzz(func(t *testing.T, data []byte) {
		limit := dataset.WithLimit(1 << 20)
		for _, err := range []error{
			errorOf(dataset.ReadIDX, data, limit), errorOf(dataset.ReadNPY, data, limit),
			errorOf(dataset.ReadNPZ, data, limit), errorOf(dataset.ReadSafetensors, data, limit),
		} {
			if tensor.CodeOf(err) == tensor.Unknown {
				t.Errorf("an error has no code: %v", err)
			}
		}
	})
}

func TestReadFileTakesAnyReaderAndNamesTheFile(t *testing.T) {
	path, want := filepath.Join(t.TempDir(), "data"), map[string]*tensor.Tensor{"a": kit.Must(tensor.Zeros(tensor.Int32, 3))}
	_, err := dataset.ReadFile(path, dataset.ReadNPY)
	kit.Error(t, err, tensor.NotFound, path)

	kit.OK(t, os.WriteFile(path, kit.Safetensors(want), 0o600))
	kit.Equal(t, kit.Must(dataset.ReadFile(path, dataset.ReadSafetensors)), want)
	_, err = dataset.ReadFile(path, dataset.ReadSafetensors, dataset.WithLimit(4))
	kit.Error(t, err, tensor.ResourceExhausted, path)
	_, err = dataset.ReadFile(path, dataset.ReadNPY)
	kit.Error(t, err, tensor.InvalidArgument, path, ".npy")
	_, err = dataset.ReadFile(filepath.Dir(path), dataset.ReadNPY)
	kit.Error(t, err, tensor.InvalidArgument, "is a folder")
	_, err = dataset.ReadFile[int](path, nil)
	kit.Error(t, err, tensor.InvalidArgument, "reader")
}
