package onnx_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// largeModel has weights that Load leaves in the file at first: one that trains, a copy of it that PyTorch has merged, a mask
// that is not finite in its last rows alone, and one that nothing uses.
func largeModel() source {
	m := modelOf(20, "x float32 ?,300 -> y", "w ~ 300,300", "mask ~ 300,300", "unused ~ 70000", "twin = Identity w",
		"masked = Max w mask", "a = MatMul x masked", "y = Gemm a twin transB=1")
	m.ProducerName = new("pytorch")
	mask := kit.Must(tensor.View[float32](kit.Must(file.Decode(m.Graph.Initializers[1]))))
	mask[len(mask)-1] = float32(math.Inf(-1))
	return m
}

func TestLargeWeightsAreTheSameFromAFileAndInShards(t *testing.T) {
	inline, external, x := filepath.Join(t.TempDir(), "inline.onnx"), filepath.Join(t.TempDir(), "external.onnx"), random(9, 5, 300)
	kit.OK(t, os.WriteFile(inline, largeModel().bytes(), 0o666))
	kit.OK(t, file.Write(external, largeModel().Model, 1000))
	plain := cpu.New(0)
	defer plain.Close() //nolint:errcheck // it cannot fail
	want := mustCall(t, plain, kit.Must(onnx.Parse(t.Context(), plain, largeModel().bytes())), mirrored, x)
	for _, path := range []string{inline, external} {
		saved := filepath.Join(t.TempDir(), "saved.onnx")
		var processes sync.WaitGroup
		for _, transport := range testutil.MemoryTransports(3) {
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1), parallel.WithSharding(0)))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				m := kit.Must(onnx.Load(t.Context(), d, path))
				kit.Equal(t, trainable(m), map[string]bool{"w": true, "twin": true})
				kit.Equal(t, m.Variables()[0].Sharded(), true)
				kit.Equal(t, kit.Must(call(t, d, m, mirrored, x)), want)
				kit.Equal(t, m.Save(t.Context(), saved), nil)
			})
		}
		processes.Wait()
		kit.Equal(t, mustCall(t, plain, kit.Must(onnx.Load(t.Context(), plain, saved)), mirrored, x), want)
		near(t, mustCall(t, plain, kit.Must(onnx.Load(t.Context(), plain, path, onnx.WithoutTraining())), mirrored, x), want)
	}
}

func TestAFileThatIsCutWithinALargeWeightIsNamed(t *testing.T) {
	whole, path := largeModel().bytes(), filepath.Join(t.TempDir(), "model.onnx")
	for length := 0; length < len(whole); length += 1 + length/2 {
		kit.OK(t, os.WriteFile(path, whole[:length], 0o666))
		_, err := onnx.Load(t.Context(), kit.CPU(t, 0), path)
		kit.Error(t, err, tensor.DataLoss, "cut short")
	}
	misshapen := largeModel()
	misshapen.Graph.Initializers[0].Dims[0]++
	kit.OK(t, os.WriteFile(path, misshapen.bytes(), 0o666))
	_, err := onnx.Load(t.Context(), kit.CPU(t, 0), path)
	kit.Error(t, err, tensor.DataLoss, `"w"`, "360000 bytes")
}

func TestLoadingHoldsOneWeightBesideTheModel(t *testing.T) {
	kit.Alone(t, func() {
		const layers, size = 16, 64 * kit.MiB
		lines := []string{"w0 ~ 1024,1024", "y1 = MatMul y0 w0"}
		for i := 1; i < layers; i++ {
			lines = append(lines, fmt.Sprintf("w%d ~ 1024,1024", i), fmt.Sprintf("y%d = MatMul y%d w%[2]d", i+1, i))
		}
		path, d := filepath.Join(t.TempDir(), "model.onnx"), cpu.New(0)
		defer d.Close() //nolint:errcheck // it cannot fail
		kit.OK(t, os.WriteFile(path, modelOf(20, fmt.Sprint("y0 float32 ?,1024 -> y", layers), lines...).bytes(), 0o666))
		kit.GrowsAtMost(t, size*7/4, func() { kit.Must(onnx.Load(t.Context(), d, path)) })
	})
}
