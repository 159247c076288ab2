// Loading OpenCL would make the tests need a C library, which they do not have under QEMU.

//go:build !arm64

package train_test

import (
	"sync"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/opencl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// Its batches have 7 and 3 examples, which leaves replicas empty, and more so in parts.
func TestAJobOnGPUsHasTheBitsOfTheCPUWhateverItUses(t *testing.T) {
	for name, define := range map[string]func(*nn.Builder) nn.Layer{"convnet": smallConvnet, "recurrent": rowReader(nn.Recompute)} {
		t.Run(name, func(t *testing.T) {
			first, second := kit.GPU(t, opencl.New), kit.GPU(t, opencl.New)
			trained := func(d customdevice.Device, steps int, eager bool, folder string) string {
				job := convnetJob(t, d, define, 10, 7, 7)
				job.Steps, job.Eager, job.MicroBatch, job.MaxGradientNorm = steps, eager, 4, 0.1
				job.Checkpoints = variable.NewCheckpoints(variable.Folder(folder))
				return finished(t, job)
			}
			want, folder := trained(kit.Parallel(t, 4), 4, false, t.TempDir()), t.TempDir()
			strict := kit.Must(customdevice.NewFallback(second, customdevice.WithoutHost()))
			trained(kit.Over(t, first, first, first, first), 1, false, folder)
			trained(kit.Over(t, kit.Over(t, first, first), strict, kit.CPU(t, 0)), 2, true, folder)
			trained(kit.Over(t, first, strict, first, kit.Failing(second, "none", nil)), 3, false, folder)
			var processes sync.WaitGroup
			for process, transport := range testutil.MemoryTransports(2) {
				processes.Go(func() {
					d := kit.Must(parallel.Join(t.Context(), transport, [][]customdevice.Device{{first}, {second, second, second}}[process]))
					kit.Equal(t, trained(d, 4, false, folder), want)
					kit.OK(t, d.Close())
				})
			}
			processes.Wait()
		})
	}
}

func TestASparseJobOnGPUsHasTheBitsOfTheCPUShardedOrNot(t *testing.T) {
	gpu, r := kit.GPU(t, opencl.New), sparseRecipes[1]
	strict := kit.Must(customdevice.NewFallback(gpu, customdevice.WithoutHost()))
	want := finished(t, r.clickJob(kit.Parallel(t, 3), false))
	kit.Equal(t, finished(t, r.clickJob(kit.Over(t, gpu, gpu, strict), false)), want)
	kit.Equal(t, finished(t, r.clickJob(kit.Sharding(t, gpu, gpu, strict), false)), want)
}

func TestACompressedJobOnGPUsHasTheBitsOfTheCPU(t *testing.T) {
	gpu := kit.GPU(t, opencl.New)
	strict := kit.Must(customdevice.NewFallback(gpu, customdevice.WithoutHost()))
	for _, compress := range compressions {
		want := finished(t, compress(withMomentum.job(kit.Parallel(t, 2), false)))
		kit.Equal(t, finished(t, compress(withMomentum.job(kit.Over(t, gpu, strict), false))), want)
	}
}
