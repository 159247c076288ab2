package tensorfile_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/lockstep/lockstep/internal/tensorfile"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

const noLimit = math.MaxInt64

var idxFile = []byte{0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0x01, 0x02, 0xff, 0xfe}

func zipped(data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	kit.Must(w.Write(data))
	kit.Must(0, w.Close())
	return out.Bytes()
}

func safetensorsFile(header string, data ...byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func idxError(data []byte) error {
	_, err := tensorfile.ReadIDX(bytes.NewReader(data), noLimit)
	return err
}

func safetensorsError(data []byte) error {
	_, err := tensorfile.ReadSafetensors(bytes.NewReader(data), noLimit)
	return err
}

func TestIDXIsBigEndianAndMayBeZipped(t *testing.T) {
	for _, file := range [][]byte{idxFile, zipped(idxFile)} {
		got, err := tensorfile.ReadIDX(iotest.OneByteReader(bytes.NewReader(file)), noLimit)
		kit.OK(t, err)
		kit.Equal(t, got, kit.Must(tensor.From([][]int16{{258, -2}})))
	}
}

func TestEveryTruncationIsDataLoss(t *testing.T) {
	weights := safetensorsFile(`{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}`, 1, 2)
	for n := range idxFile {
		kit.Error(t, idxError(idxFile[:n]), tensor.DataLoss, fmt.Sprint("found ", n))
	}
	for n := range len(zipped(idxFile)) {
		kit.Error(t, idxError(zipped(idxFile)[:n]), tensor.DataLoss)
	}
	for n := range weights {
		kit.Error(t, safetensorsError(weights[:n]), tensor.DataLoss, fmt.Sprint("found ", n))
	}
	kit.Error(t, idxError(idxFile[:13]), tensor.DataLoss, "expected 16 bytes")
}

func TestDamageIsNeverReadAsData(t *testing.T) {
	badSum := zipped(idxFile)
	badSum[len(badSum)-6] ^= 1
	kit.Error(t, idxError(badSum), tensor.DataLoss, "damaged")
	kit.Error(t, idxError(append(slices.Clone(idxFile), 0)), tensor.DataLoss, "goes on past the 16 bytes")
	kit.Error(t, idxError([]byte("<html>")), tensor.InvalidArgument, "not an IDX file")
	kit.Error(t, safetensorsError([]byte("PK\x03\x04\x00\x00\x08\x08")), tensor.InvalidArgument, "torch.save")
	kit.Error(t, safetensorsError(safetensorsFile(`{"a":3}`)), tensor.InvalidArgument, "header")
	kit.Error(t, safetensorsError(safetensorsFile(`{"a":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}}`, 1, 2, 3)), tensor.DataLoss, `"a"`)
}

func TestAHeaderThatClaimsTooMuchAllocatesNothing(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	kit.Error(t, idxError([]byte{0, 0, 8, 1, 0x7f, 0, 0, 0, 1}), tensor.DataLoss)
	kit.Error(t, safetensorsError(safetensorsFile(`{"a":{"dtype":"U8","shape":[2000000000],"data_offsets":[0,2000000000]}}`)), tensor.DataLoss)
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 1<<20 {
		t.Errorf("allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}

func TestSafetensorsRoundTrip(t *testing.T) {
	want := map[string]*tensor.Tensor{"scalar": tensor.Scalar(2.5), `<"é">`: kit.Must(tensor.Zeros(tensor.Int16, 3, 0))}
	for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
		want[dtype.String()] = kit.Must(tensor.Zeros(dtype, 3))
		want[dtype.String()].Bytes()[1] = 1
	}
	kit.Equal(t, kit.Must(tensorfile.ReadSafetensors(bytes.NewReader(kit.Safetensors(want)), noLimit)), want)
}

func TestAHeaderLengthThatLooksLikeGzipIsNotUnzipped(t *testing.T) {
	const length = 0x088b1f
	file := safetensorsFile(fmt.Sprintf("%-*s", length, `{"__metadata__":{"format":"pt"}}`))
	kit.OK(t, safetensorsError(file))
}
