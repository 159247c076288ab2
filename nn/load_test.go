package nn_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/kernel"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

type tensors = map[string]*tensor.Tensor

func weightsFile(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "model.safetensors")
	kit.OK(t, os.WriteFile(path, content, 0o600))
	return path
}

func valuesOf(t *testing.T, variables []*variable.Variable) tensors {
	values := tensors{}
	for _, v := range variables {
		values[v.Name()] = kit.Must(ops.Eval(t.Context(), nil, v.Read))
	}
	return values
}

// ramp has the numbers from 0 to 250 again and again, which every float type holds.
func ramp(dtype tensor.DType, shape ...int) *tensor.Tensor {
	t := kit.Must(tensor.Zeros(dtype, shape...))
	numbers := make([]byte, 251)
	for i := range numbers {
		numbers[i] = byte(i)
	}
	period := kit.Must(tensor.Zeros(dtype, len(numbers))).Bytes()
	kernel.Convert(dtype, period, tensor.Uint8, numbers)
	for chunk := range slices.Chunk(t.Bytes(), len(period)) {
		copy(chunk, period)
	}
	return t
}

func vectors(length int, names ...string) func(*nn.Builder) any {
	return func(b *nn.Builder) any {
		for _, name := range names {
			b.Parameter(name, nn.Normal(1), length)
		}
		return nil
	}
}

func TestLoadGivesWhatBuildAndLoadWeightsDo(t *testing.T) {
	define := func(b *nn.Builder) any {
		b.Parameter("scale", nil)
		nn.NewDense(b, "head", 2, 2)
		return nn.NewBatchNorm(b, "norm", 2)
	}
	for _, d := range []customdevice.Device{kit.Parallel(t, 2), kit.Failing(kit.CPU(t, 0), "none", nil)} {
		for name := range strings.FieldsSeq("copies.safetensors bfloat16.safetensors float8_e4m3fn.safetensors old.safetensors tied.safetensors sharded") {
			path := "../variable/testdata/pytorch/" + name
			_, built, err := nn.Build(t.Context(), d, 0, define)
			kit.OK(t, err)
			kit.Destroy(t, built...)
			kit.OK(t, variable.LoadWeights(t.Context(), path, built))
			_, loaded, err := nn.Load(t.Context(), d, 0, path, define)
			kit.OK(t, err)
			kit.Destroy(t, loaded...)
			kit.Equal(t, valuesOf(t, loaded), valuesOf(t, built))
		}
	}
}

func TestLoadInitializesOnlyWhatTheFilesMayLack(t *testing.T) {
	const length = 70_001 // of several pieces
	d, want := cpu.New(0), ramp(tensor.Float32, length)
	path := weightsFile(t, kit.Safetensors(tensors{
		"model.a": ramp(tensor.BFloat16, length), "model.b": ramp(tensor.Float16, length), "model.c": want, "tied.c": want, "unused": ramp(tensor.Int8, 3),
	}))
	var lacked []string
	_, loaded, err := nn.Load(t.Context(), d, 7, path, func(b *nn.Builder) any {
		for _, name := range []string{"c", "a", "b"} {
			b.Parameter(name, func(s *ops.Scope, _ ops.Handle) ops.Handle { return s.Fail("Initializer", tensor.Internal) }, length)
		}
		return b.Parameter("w", nn.Normal(1), 3)
	}, variable.WithRenaming(func(stored string) string {
		return strings.TrimPrefix(strings.TrimPrefix(stored, "model."), "unused")
	}), variable.WithMissingAllowed(func(name string) bool {
		lacked = append(lacked, name)
		return true
	}))
	kit.OK(t, err)
	kit.Equal(t, lacked, []string{"w"})
	values := valuesOf(t, loaded)
	for _, name := range []string{"a", "b", "c"} {
		kit.Equal(t, values[name].Equal(want), true)
	}
	kit.Equal(t, values["w"], kit.Must(ops.Eval(t.Context(), nil, kit.Must(buildOne(t, d, nn.Normal(1), 3)).Read)))
}

func TestLoadNamesEveryMisfitAndKeepsNothing(t *testing.T) {
	d, two := kit.CPU(t, 0), ramp(tensor.Float32, 2) // whose cleanup looks for leaks
	content := kit.Safetensors(tensors{"a": two, "b": ramp(tensor.Float32, 3), "c": kit.Must(tensor.From([]float32{0, 2}))})
	load := func(content []byte, names ...string) error {
		_, _, err := nn.Load(t.Context(), d, 0, weightsFile(t, content), vectors(2, names...))
		return err
	}
	kit.Error(t, load(content, "a", "x", "b", "y"), tensor.InvalidArgument, `lacks ["x" "y"]`, `"b" is float32[3]`, `takes ["c"]`, "model.safetensors")
	kit.Error(t, load(content, "a", "c"), tensor.InvalidArgument, `takes ["b"]`)
	kit.Error(t, load(content, "a", "a"), tensor.AlreadyExists)
	kit.Error(t, load(kit.Safetensors(tensors{"a": two, "c": kit.Must(tensor.From([]float32{0, 2}))}), "a"), tensor.InvalidArgument, `takes ["c"]`)
	kit.Error(t, load(content[:len(content)-1], "a"), tensor.DataLoss)
	kit.Error(t, load(append(content, 0), "a"), tensor.DataLoss)
	kit.Error(t, load([]byte("not a file of weights"), "a"), tensor.InvalidArgument, "not a safetensors file")

	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	kit.Must(zipper.Write(content))
	kit.OK(t, zipper.Close())
	kit.Error(t, load(zipped.Bytes(), "a"), tensor.InvalidArgument, "unzip it")
	_, _, err := nn.Load(t.Context(), d, 0, filepath.Join(t.TempDir(), "none"), vectors(2, "a"))
	kit.Error(t, err, tensor.NotFound, "none")
	_, _, err = nn.Load(t.Context(), nil, 0, weightsFile(t, content), vectors(2, "a"))
	kit.Error(t, err, tensor.InvalidArgument, "device")
}

func TestLoadConvertsToTheTypeOfFrozenParameters(t *testing.T) {
	path := weightsFile(t, kit.Safetensors(tensors{"a": ramp(tensor.Float32, 9), "b": ramp(tensor.BFloat16, 9)}))
	_, loaded, err := nn.Load(t.Context(), cpu.New(0), 0, path, func(b *nn.Builder) any { return vectors(9, "a", "b")(b.Frozen(tensor.BFloat16)) })
	kit.OK(t, err)
	kit.Equal(t, valuesOf(t, loaded), tensors{"a": ramp(tensor.BFloat16, 9), "b": ramp(tensor.BFloat16, 9)})
}

func TestLoadVerifiesACheckpointAndPassesOverTheOptimizersState(t *testing.T) {
	d, folder := cpu.New(0), t.TempDir()
	saved := []*variable.Variable{kit.Variable(t, d, "a", []float32{1, 2}), kit.Variable(t, d, "a.velocity", []float32{3, 4})}
	kit.OK(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), 1, saved, nil))
	content := kit.Must(os.ReadFile(filepath.Join(folder, "checkpoint-000000001.safetensors")))
	_, loaded, err := nn.Load(t.Context(), d, 0, weightsFile(t, content), vectors(2, "a"))
	kit.OK(t, err)
	kit.Equal(t, valuesOf(t, loaded), valuesOf(t, saved[:1]))
	content[len(content)-45] ^= 1
	_, _, err = nn.Load(t.Context(), d, 0, weightsFile(t, content), vectors(2, "a"))
	kit.Error(t, err, tensor.DataLoss, "checksum")
}

func TestLoadFailsInAllProcessesIfItFailsInOne(t *testing.T) {
	two := ramp(tensor.Float32, 2)
	whole := weightsFile(t, kit.Safetensors(tensors{"a": two, "b": two}))
	others := map[string]tensor.Code{
		whole + ".absent": tensor.NotFound,
		weightsFile(t, kit.Safetensors(tensors{"a": two})):                                         tensor.InvalidArgument,
		weightsFile(t, kit.Safetensors(tensors{"a": two, "b": two, "c": ramp(tensor.Float32, 3)})): tensor.InvalidArgument,
	}
	for other, code := range others {
		synctest.Test(t, func(t *testing.T) {
			var processes sync.WaitGroup
			for rank, transport := range testutil.MemoryTransports(2) {
				processes.Go(func() {
					d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1)))
					defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
					_, _, err := nn.Load(t.Context(), d, 0, []string{whole, other}[rank], vectors(2, "a", "b"))
					_, _, nextErr := nn.Load(t.Context(), d, 0, whole, vectors(2, "a", "b"))
					if tensor.CodeOf(err) != code || !strings.Contains(err.Error(), other) || nextErr != nil {
						t.Errorf("rank %d got %v, and then %v", rank, err, nextErr)
					}
				})
			}
			processes.Wait()
		})
	}
}

func TestLoadingAndSavingHoldTheModelOnce(t *testing.T) {
	const length, size = 1 << 20, 64 * kit.MiB
	for name, spare := range map[string]int{"shared": 6 * kit.MiB, "wrapped": 32 * kit.MiB} {
		t.Run(name, func(t *testing.T) {
			kit.Alone(t, func() {
				stored, weight := tensors{}, ramp(tensor.BFloat16, length)
				var names []string
				for i := range size / (4 * length) {
					names = append(names, fmt.Sprint("layer", i))
					stored[names[i]] = weight
				}
				path, d := weightsFile(t, kit.Safetensors(stored)), kit.Failing(cpu.New(0), "none", nil)
				if name == "shared" {
					d = kit.Over(t, cpu.Devices(2)...)
				}
				kit.GrowsAtMost(t, size+spare, func() {
					_, variables, err := nn.Load(t.Context(), d, 0, path, vectors(length, names...))
					kit.OK(t, err)
					kit.Destroy(t, variables...)
					kit.OK(t, variable.WriteWeights(t.Context(), io.Discard, variables))
				})
			})
		})
	}
}
