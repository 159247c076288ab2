package nn_test

import (
	"bytes"
	"path/filepath"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func shardedModel(b *nn.Builder) bool {
	nn.NewEmbedding(b, "table", 1000, 13)
	nn.NewDense(b.Frozen(tensor.BFloat16), "frozen", 100, 90).AddLoRA(b, 50, 1)
	b.Parameter("centred", func(s *ops.Scope, zeros ops.Handle) ops.Handle { // which needs all its rows
		x := ops.RandomUniform(s, zeros)
		return ops.Sub(s, x, ops.Mean(s, x, 0))
	}, 90, 100)
	return true
}

func TestAShardedModelIsBuiltAndLoadedWithTheValuesOfAWholeOne(t *testing.T) {
	written := func(_ bool, variables []*variable.Variable, err error) []byte {
		var file bytes.Buffer
		kit.Equal(t, variable.WriteWeights(t.Context(), &file, kit.Must(variables, err)), nil)
		return file.Bytes()
	}
	plain := cpu.New(0)
	defer plain.Close() //nolint:errcheck // it cannot fail
	want := written(nn.Build(t.Context(), plain, 7, shardedModel))
	path, folder := weightsFile(t, want), t.TempDir()
	var processes sync.WaitGroup
	for process, transport := range testutil.MemoryTransports(3) {
		processes.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1+process%2), parallel.WithSharding(0)))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			_, variables, err := nn.Build(t.Context(), d, 7, shardedModel)
			kit.Equal(t, written(true, variables, err), want)
			kit.Equal(t, variables[0].Sharded(), true)
			kit.Equal(t, written(nn.Load(t.Context(), d, 0, path, shardedModel)), want)
			kit.Equal(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), 1, variables, nil), nil)
		})
	}
	processes.Wait()
	other := kit.Must(parallel.New(cpu.Devices(3), parallel.WithSharding(0)))
	defer other.Close()
	for _, d := range []customdevice.Device{plain, other} {
		kit.Equal(t, written(nn.Load(t.Context(), d, 0, filepath.Join(folder, "checkpoint-000000001.safetensors"), shardedModel)), want)
	}
}

// The table is 32 MiB. An initializer holds a few values of the size of a process's share.
func TestNoProcessBuildsAWholeTable(t *testing.T) {
	var processes sync.WaitGroup
	for _, transport := range testutil.MemoryTransports(8) {
		processes.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1, cpu.WithMemoryLimit(16*kit.MiB)), parallel.WithSharding(0)))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			_, _, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) nn.Layer { return nn.NewEmbedding(b, "table", 1<<18, 32) })
			kit.Equal(t, err, nil)
		})
	}
	processes.Wait()
}
