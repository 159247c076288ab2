package parallel_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// inProcesses runs a program in as many goroutines as it is given widths, each as a process with that many replicas.
func inProcesses(t *testing.T, widths []int, program func(process int, d customdevice.Device)) {
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		for process, transport := range testutil.MemoryTransports(len(widths)) {
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(widths[process])))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				program(process, d)
			})
		}
		processes.Wait()
	})
}

func try(d customdevice.Device, body func(*ops.Scope)) error {
	return ops.Run(context.Background(), d, func(s *ops.Scope) error { body(s); return nil })
}

func is(t *testing.T, h ops.Handle, want any) {
	got, err := h.Read(context.Background())
	if !got.Equal(kit.Must(tensor.From(want))) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func TestEachProcessHoldsSomeReplicasWithGlobalIndices(t *testing.T) {
	inProcesses(t, []int{2, 1}, func(process int, d customdevice.Device) {
		kit.Equal(t, try(d, func(s *ops.Scope) {
			is(t, parallel.Unpack(s, parallel.DeviceIndex(s))[0], int32(2*process))
			is(t, parallel.AllGather(s, parallel.Shard(s, []int{1, 2, 3, 4})), []int{1, 2, 3, 4})
			is(t, parallel.AllGather(s, parallel.ShardLocal(s, [][]int{{}, {5, 6}}[process])), []int{5, 6})
			is(t, parallel.AllGather(s, parallel.Pack(s, [][][]int{{{1}, {}}, {{2, 3}}}[process]...)), []int{1, 2, 3})
		}), nil)
	})
}

func TestProcessesThatDisagreeAllFailAndCanGoOn(t *testing.T) {
	inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) {
		ctx := context.Background()
		kit.Error(t, try(d, func(s *ops.Scope) { parallel.Shard(s, []int{process}) }), tensor.InvalidArgument, "ShardLocal")
		_, err := variable.New(ctx, d, "w", process)
		kit.Error(t, err, tensor.InvalidArgument, `variable "w"`, "checksum")
		kit.Error(t, ops.Run(ctx, d, func(*ops.Scope) error { return nil }, ops.WithSeed(uint64(process), 0)), tensor.InvalidArgument, "seed 1")

		v := kit.Must(variable.New(ctx, d, "v", 1))
		err = ops.Run(ctx, d, func(s *ops.Scope) error {
			if v.AssignAdd(s, ops.Const(s, 1)); process == 1 {
				return tensor.Errorf(tensor.OutOfRange, "out of paper")
			}
			return nil
		})
		kit.Error(t, err, tensor.OutOfRange, "out of paper")
		kit.Equal(t, try(d, func(s *ops.Scope) { is(t, parallel.Sum(s, parallel.Vary(s, v.Read(s))), 3) }), nil)
	})
}

func TestAProcessThatLeavesFailsTheOthersAtOnce(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
		if start := time.Now(); process == 0 {
			kit.Error(t, try(d, func(s *ops.Scope) { parallel.Barrier(s) }), tensor.Aborted, "member 1")
			kit.Equal(t, time.Since(start), 0)
		}
	})
}

func TestAProcessThatRunsOutOfDataGivesEmptyShards(t *testing.T) {
	folder := t.TempDir()
	inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) {
		ctx := context.Background()
		data := kit.Must(dataset.NewTable([]any{[][]float32{{1}, {2, 3, 4, 5, 6}}[process]}, 2, dataset.WithLocalData()))
		first := func(_ *ops.Scope, in []ops.Handle) ops.Handle { return in[0] }
		kit.Equal(t, kit.Must(train.Evaluate(ctx, d, data, first)), 3.5)
		for _, steps := range []int{2, 3} { // the second run resumes
			w, seen := kit.Must(variable.New(ctx, d, "w", float32(0))), kit.Must(variable.New(ctx, d, "seen", float32(0), variable.WithValuePerDevice()))
			done := kit.Must(train.Fit(ctx, train.Job{
				Device: d, Data: data, Steps: steps, Schedule: train.Constant(1), Optimizer: kit.Must(train.NewSGD(ctx, []*variable.Variable{w})),
				Checkpoints: variable.NewCheckpoints(variable.Folder(folder)), Variables: []*variable.Variable{seen},
				Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
					seen.AssignAdd(s, ops.Sum(s, in[0]))
					return ops.Mul(s, in[0], w.Read(s))
				},
			}))
			if steps == 3 {
				kit.Equal(t, []int{done.ResumedAt, done.Examples}, []int{2, 6})
				kit.Equal(t, try(d, func(s *ops.Scope) {
					is(t, w.Read(s), float32(-2-4.5-6))
					is(t, parallel.AllGather(s, seen.Read(s)), []float32{1, 2 + 4 + 6, 3 + 5})
				}), nil)
			}
		}
	})
}
