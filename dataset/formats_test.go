package dataset_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestWhatFollowsAnArrayIsLeftInTheReader(t *testing.T) {
	t.Parallel()
	array, want := fixture("version1.npy"), cube(t, tensor.Float32)
	for _, r := range readers(append(slices.Clone(array), "\x00\x00 and more"...)) {
		kit.Equal(t, kit.Must(dataset.ReadNPY(r)), want)
	}
	r := bytes.NewBuffer(slices.Concat(array, fixture("version2.npy"), array, []byte("rest")))
	for range 3 {
		kit.Equal(t, kit.Must(dataset.ReadNPY(r)), want)
	}
	kit.Equal(t, r.String(), "rest")

	damaged := gzipped(append(slices.Clone(array), make([]byte, 10_000)...))
	damaged[len(damaged)-6] ^= 1
	kit.Error(t, errorOf(dataset.ReadNPY, damaged), tensor.DataLoss, "checksum")
	kit.Error(t, errorOf(dataset.ReadNPY, gzipped(append(slices.Clone(array), make([]byte, 2<<20)...)), dataset.WithLimit(100)), tensor.ResourceExhausted)
}

// archiveOf takes each member's name and content in turn, and stores them uncompressed.
func archiveOf(members ...string) []byte {
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	for member := range slices.Chunk(members, 2) {
		kit.Must(io.WriteString(kit.Must(w.CreateHeader(&zip.FileHeader{Name: member[0]})), member[1]))
	}
	kit.Must(0, w.Close())
	return out.Bytes()
}

func TestAnArchivesArraysAreThoseThatNumPyFinds(t *testing.T) {
	t.Parallel()
	array, want := string(fixture("version1.npy")), cube(t, tensor.Float32)
	archive := archiveOf("twice.npy", string(fixture("records.npy")), "meta.json", "{}", "empty", "", "text.npy", "no array", "notes.gz", "\x1f\x8b\x08",
		"bare", array, "padded.npy", array+"padding", "twice.npy", array)
	for _, r := range readers(archive) {
		kit.Equal(t, kit.Must(dataset.ReadNPZ(r)), map[string]*tensor.Tensor{"bare": want, "padded": want, "twice": want})
	}
	kit.Error(t, errorOf(dataset.ReadNPZ, archive, dataset.WithOnly("bare", "meta.json")), tensor.InvalidArgument, `"meta.json" is not an array`)
	kit.Error(t, errorOf(dataset.ReadNPZ, archiveOf("data.pkl", "pickled")), tensor.InvalidArgument, "no array")
	for sound, damaged := range map[string]string{"NUMPY": "NUMPI", "padding": "pudding"} {
		archive := bytes.Replace(archiveOf("a.npy", array+"padding", "b.npy", array), []byte(sound), []byte(damaged), 1)
		kit.Error(t, errorOf(dataset.ReadNPZ, archive), tensor.DataLoss, `"a"`)
	}
}

func TestArraysThatNoTensorHoldsCanBeSkipped(t *testing.T) {
	t.Parallel()
	array, objects := string(fixture("version1.npy")), string(fixture("objects.npy"))
	archive := archiveOf("x.npy", array, "names.npy", objects, "twice.npy", array, "twice.npy", objects)
	var skipped []string
	skipping := dataset.WithSkipping(func(name string, why error) {
		kit.Error(t, why, tensor.InvalidArgument, `"O"`)
		skipped = append(skipped, name)
	})
	kit.Equal(t, kit.Must(dataset.ReadNPZ(bytes.NewReader(archive), skipping)), map[string]*tensor.Tensor{"x": cube(t, tensor.Float32)})
	kit.Equal(t, skipped, []string{"twice", "names"})
	kit.Error(t, errorOf(dataset.ReadNPZ, archive), tensor.InvalidArgument, `"twice"`, "WithSkipping")
	kit.Error(t, errorOf(dataset.ReadNPZ, archive, skipping, dataset.WithOnly("names")), tensor.InvalidArgument, `"names"`, "astype")
	kit.Error(t, errorOf(dataset.ReadNPZ, archiveOf("cut.npy", array[:200]), skipping), tensor.DataLoss, `"cut"`)
}

func safetensorsOf(header string, data ...byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func TestASafetensorsHeaderMayHaveOtherKeysAndTypes(t *testing.T) {
	t.Parallel()
	const wanted = `"b":{"dtype":"U8","shape":[],"data_offsets":[4,5],"DTYPE":"I8","more":[1,{}]}`
	for dtype, length := range map[string]int{"F8_E4M3": 4, "F8_E5M2": 4, "F4": 8, "NOT_INVENTED_YET": 3} {
		file := safetensorsOf(fmt.Sprintf(` {"__metadata__":null,"a":{"dtype":%q,"shape":[%d],"data_offsets":[0,4]},%s}`, dtype, length, wanted), 1, 2, 3, 4, 5)
		for _, r := range readers(file) {
			kit.Equal(t, kit.Must(dataset.ReadSafetensors(r, dataset.WithOnly("b"))), map[string]*tensor.Tensor{"b": tensor.Scalar[uint8](5)})
		}
		kit.Error(t, errorOf(dataset.ReadSafetensors, file), tensor.InvalidArgument, `"a" is `+dtype, "WithOnly")
	}
	for _, entry := range []string{
		`null`, `{"dtype":"U8","data_offsets":[0,1]}`, `{"dtype":"U8","shape":[1],"data_offsets":[0,1,1]}`, `{"dtype":"U8","shape":[-1],"data_offsets":[0,1]}`,
	} {
		kit.Error(t, errorOf(dataset.ReadSafetensors, safetensorsOf(`{"a":`+entry+`}`, 1)), tensor.InvalidArgument, `"a"`)
	}
	backwards := safetensorsOf(`{"a":{"dtype":"F4","shape":[],"data_offsets":[0,-4]},` + wanted + `}`)
	kit.Error(t, errorOf(dataset.ReadSafetensors, backwards, dataset.WithOnly("b")), tensor.DataLoss, `"a"`)
}

// A badSector fails every random access that covers one offset.
type badSector struct {
	*bytes.Reader
	at int64
}

func (b badSector) ReadAt(p []byte, offset int64) (int, error) {
	if offset <= b.at && b.at < offset+int64(len(p)) {
		return 0, io.ErrUnexpectedEOF
	}
	return b.Reader.ReadAt(p, offset)
}

func cutEverywhere[T any](t *testing.T, read func(io.Reader, ...dataset.ReadOption) (T, error), file []byte) {
	t.Helper()
	for _, content := range [][]byte{file, gzipped(file)} {
		for n := range content {
			for _, cause := range []error{io.ErrUnexpectedEOF, fmt.Errorf("the connection ended: %w", io.EOF), iotest.ErrTimeout} {
				_, err := read(io.MultiReader(bytes.NewReader(content[:n]), iotest.ErrReader(cause)))
				kit.Error(t, err, cause)
				kit.Equal(t, tensor.CodeOf(err), tensor.Unavailable)
			}
		}
	}
}

func TestAReaderThatFailsIsNotADamagedFile(t *testing.T) {
	t.Parallel()
	archive := fixture("stored.npz")
	cutEverywhere(t, dataset.ReadIDX, []byte{0, 0, 0x0b, 1, 0, 0, 0, 2, 1, 2, 3, 4})
	cutEverywhere(t, dataset.ReadNPY, fixture("version2.npy"))
	cutEverywhere(t, dataset.ReadNPZ, archive)
	cutEverywhere(t, dataset.ReadSafetensors, kit.Safetensors(map[string]*tensor.Tensor{"a": cube(t, tensor.Uint8)}))
	large := archiveOf("a.npy", string(fixture("version2.npy")), "filler", string(make([]byte, 2000)))
	for _, at := range []int{0, 100, 200, len(large) - 1} {
		_, err := dataset.ReadNPZ(badSector{bytes.NewReader(large), int64(at)})
		kit.Equal(t, tensor.CodeOf(err), tensor.Unavailable)
	}
}
