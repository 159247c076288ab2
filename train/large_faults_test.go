package train_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A wrapper that injects faults takes its device out of the union, so the faults in this file come from inside.

// tripwire is what the op Tripwire calls, if it is set. That op and its gradient copy their operand.
var tripwire atomic.Pointer[func(context.Context) error]

var registerTripwire = sync.OnceValue(func() error {
	return errors.Join(customdevice.Register(customdevice.OpDef{
		Name: "Tripwire", Operands: 1, JointlyPure: true, // or the union would decline its graph
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			if trip := tripwire.Load(); trip != nil {
				return (*trip)(ctx)
			}
			return nil
		},
	}), autodiff.Register("Tripwire", func(s *ops.Scope, c *autodiff.Call) []ops.Handle {
		return []ops.Handle{wired(s, c.Gradients[0])}
	}))
})

func wired(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "Tripwire", nil, x) }

// A setup is a way to run jobs on unwrapped devices.
type setup struct {
	replicas               int
	eager, sparse, sharded bool
}

func (c setup) device(t *testing.T, options ...cpu.Option) customdevice.Device {
	switch {
	case c.replicas == 1:
		return kit.CPU(t, 0, options...)
	case c.sharded:
		return kit.Sharding(t, cpus(t, c.replicas, options...)...)
	}
	return kit.Over(t, cpus(t, c.replicas, options...)...)
}

// job uses each of the given layers twice.
func (c setup) job(r recipe, d customdevice.Device, between ...nn.Layer) train.Job {
	if c.sparse {
		r.average = false
		return r.clickJob(d, c.eager, slices.Repeat(between, 2)...)
	}
	return r.job(d, c.eager, between...)
}

// onUnwrappedDevices runs a test on one device and on a union, with each kind of step.
func onUnwrappedDevices(t *testing.T, test func(*testing.T, setup)) {
	all := []setup{
		{replicas: 3}, {replicas: 3, eager: true}, {replicas: 1}, {replicas: 3, sparse: true}, {replicas: 2, sparse: true, eager: true},
		{replicas: 3, sharded: true}, {replicas: 3, sharded: true, sparse: true}, {replicas: 2, sharded: true, sparse: true, eager: true},
	}
	for _, c := range kit.Size(all, []setup{{replicas: 2}, {replicas: 2, sharded: true, sparse: true}}) {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) { test(t, c) })
	}
}

func memoryOf(d customdevice.Device) (stats []cpu.MemoryStats) {
	for _, leaf := range customdevice.Leaves(d) {
		stats = append(stats, leaf.(*cpu.Device).Memory())
	}
	return stats
}

func inUse(d customdevice.Device) (bytes int64) {
	for _, stats := range memoryOf(d) {
		bytes += stats.InUse
	}
	return bytes
}

// digestsByStep returns those of a job's variables before its first step and after each.
func digestsByStep(t *testing.T, job train.Job) []string {
	digests := []string{digestOf(t, job)}
	job.AfterStep = func(train.Progress) error {
		digests = append(digests, digestOf(t, job))
		return nil
	}
	finished(t, job)
	return digests
}

// checkWholeSteps checks the digest of a job's variables, and that nothing is left once they are destroyed.
func checkWholeSteps(t *testing.T, what string, job train.Job, want string) {
	t.Helper()
	if got := digestOf(t, job); got != want {
		t.Errorf("%s: the variables hash to %s, want %s", what, got, want)
	}
	destroy(job)
	if left := inUse(job.Device); left != 0 {
		t.Fatalf("%s: %d bytes are left", what, left)
	}
}

func TestAFaultInsideAStepLeavesLargeWeightsAsTheLastGoodStepDid(t *testing.T) {
	kit.OK(t, registerTripwire())
	defer tripwire.Store(nil)
	faults := []struct {
		want   error
		strike func(ctx context.Context, cancel func()) error
	}{
		{context.Canceled, func(_ context.Context, cancel func()) error { cancel(); return nil }},
		{testutil.ErrInjected, func(context.Context, func()) error { return testutil.ErrInjected }},
		{tensor.Internal, func(context.Context, func()) error { panic("the wire was tripped") }},
		{context.Canceled, func(ctx context.Context, cancel func()) error { go cancel(); return kit.Block(ctx) }},
		{tensor.Internal, func(context.Context, func()) error { runtime.Goexit(); return nil }},
	}
	onUnwrappedDevices(t, func(t *testing.T, c setup) {
		tripwire.Store(nil)
		d := c.device(t)
		newJob := func() train.Job { return c.job(withAdam, d, nn.Func(wired)) }
		want, perStep := digestsByStep(t, newJob()), 4*customdevice.Replicas(d)
		// The second step begins with the update of the first still to do.
		for at := perStep; at < 2*perStep; at += kit.Size(1, 3) {
			fault := faults[at%len(faults)]
			if customdevice.Replicas(d) == 1 && at%len(faults) == len(faults)-1 {
				fault = faults[0] // a plain device runs the op on the test's goroutine
			}
			ctx, cancel := context.WithCancel(t.Context())
			var calls atomic.Int64
			tripwire.Store(new(func(ctx context.Context) error {
				if calls.Add(1) == int64(at+1) {
					return fault.strike(ctx, cancel)
				}
				return nil
			}))
			job := newJob()
			p, err := train.Fit(ctx, job)
			cancel()
			kit.Error(t, err, fault.want)
			kit.Equal(t, p.Steps, 1)
			checkWholeSteps(t, fmt.Sprint("call ", at), job, want[1])
		}
		tripwire.Store(nil)
		kit.Equal(t, finished(t, newJob()), want[3])
	})
}

// ballast takes so many bytes of each leaf.
func ballast(t *testing.T, d customdevice.Device, bytes int64) (release func()) {
	var kept []ops.Handle
	for _, leaf := range customdevice.Leaves(d) {
		kit.Run(t, leaf, func(s *ops.Scope) {
			for size := int64(1 << 30); size >= 64; size /= 2 { // which are not rounded up
				if bytes&size != 0 {
					kept = append(kept, s.Keep(ops.Fill(s, tensor.Uint8, 0, int(size))))
				}
			}
		})
	}
	return func() {
		for _, h := range kept {
			h.Release()
		}
	}
}

func TestAStepThatRunsOutOfMemoryLeavesLargeWeightsWholeAndReadable(t *testing.T) {
	const limit = 2 << 20
	onUnwrappedDevices(t, func(t *testing.T, c setup) {
		// Gaps of under two pages between buffers stay. An eager sparse step has many small buffers, in an order that varies.
		gaps := int64(8 * os.Getpagesize())
		if c.eager && c.sparse {
			gaps *= 4
		}
		for _, r := range kit.Size([]recipe{withMomentum, withAll}, []recipe{withMomentum}) {
			d := c.device(t, cpu.WithMemoryLimit(limit))
			want := digestsByStep(t, c.job(r, d))
			for room := int64(4 << 10); ; room += room / kit.Size[int64](3, 1) {
				job := c.job(r, d)
				release := ballast(t, d, limit-memoryOf(d)[0].InUse-room)
				p, err := train.Fit(t.Context(), job)
				for _, stats := range memoryOf(d) {
					if stats.InUse+stats.Pooled > limit+gaps {
						t.Errorf("%s with room for %d bytes holds %+v", r.name, room, stats)
					}
				}
				kit.OK(t, variable.CheckMirrored(t.Context(), variablesOf(job))) // no update is left that needs more memory than there is
				release()
				checkWholeSteps(t, fmt.Sprintf("%s with room for %d bytes", r.name, room), job, want[p.Steps])
				if err == nil {
					kit.Equal(t, room > 4<<10, true) // so some runs have failed
					break
				}
				kit.Error(t, err, tensor.ResourceExhausted)
			}
		}
	})
}

// overflowingJob has a gradient that is four times the mean of a batch's rows. The second of its three batches holds a value
// in one column, whose weights are zero and so keep the loss finite. With one output, the replicas' gradients are made whole
// and then summed. With several, they are summed block by block.
func overflowingJob(t *testing.T, d customdevice.Device, outputs, column int, value float32) train.Job {
	const rows, inputs, scale = 6, 9000, 4
	values := make([]float32, 3*rows*inputs)
	for row := range rows {
		values[row*inputs+row], values[(rows+row)*inputs+column], values[(2*rows+row)*inputs+row] = 1, value, 1
	}
	w := kit.Variable(t, d, "w", kit.Must(tensor.Zeros(tensor.Float32, outputs, inputs)))
	return train.Job{
		Device: d, Data: kit.Must(dataset.NewTable([]any{kit.Must(tensor.New(values, 3*rows, inputs))}, rows)),
		Optimizer: sgd(t, 0.5, w), Schedule: train.Constant(0.1), Epochs: 1,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.Scale(s, ops.Sum(s, ops.MatMul(s, in[0], w.Read(s), ops.TransposeB), 1), scale)
		},
	}
}

func TestAGradientThatOverflowsOnlyInTheSumOverReplicasStopsOrSkipsTheStep(t *testing.T) {
	const huge = math.MaxFloat32 / 3 // each replica's share of the gradient is finite
	for _, outputs := range []int{1, 4} {
		for _, column := range kit.Size([]int{6, 4500, 8999}, []int{8999}) {
			for _, eager := range kit.Size([]bool{false, true}, []bool{false}) {
				d := kit.Parallel(t, 3)
				job, good := overflowingJob(t, d, outputs, column, huge), overflowingJob(t, d, outputs, column, 0)
				job.Eager, good.Steps = eager, 1
				kit.Must(train.Fit(t.Context(), good))
				_, err := train.Fit(t.Context(), job)
				kit.Error(t, err, tensor.OutOfRange, "step 2", "a gradient is not finite")
				kit.Equal(t, digestOf(t, job), digestOf(t, good))

				// The job's first and last batch are the same.
				job = overflowingJob(t, d, outputs, column, huge)
				job.Eager, job.SkipNonFinite = eager, true
				kit.Must(train.Fit(t.Context(), good))
				p := kit.Must(train.Fit(t.Context(), job))
				kit.Equal(t, []int{p.Steps, p.Skipped}, []int{3, 1})
				kit.Equal(t, digestOf(t, job), digestOf(t, good))
			}
		}
	}
}

func TestAnUpdateThatOverflowsALargeWeightIsCaughtBeforeItIsSaved(t *testing.T) {
	d, folder := kit.Parallel(t, 2), t.TempDir()
	w := kit.Variable(t, d, "w", make([]float32, 10_000))
	_, err := train.Fit(t.Context(), train.Job{
		Data: kit.Must(dataset.NewTable([]any{[][]float32{{1e30}, {1e30}}}, 2)), Optimizer: sgd(t, 0.9, w),
		Schedule: train.Constant(1e30), Steps: 1, Checkpoints: variable.NewCheckpoints(variable.Folder(folder)),
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Mul(s, in[0], parallel.Vary(s, w.Read(s))) },
	})
	kit.Error(t, err, tensor.OutOfRange, `"w" is not finite`)
	_, err = variable.NewCheckpoints(variable.Folder(folder)).Restore(t.Context(), []*variable.Variable{w})
	kit.Error(t, err, variable.ErrNoCheckpoint)
}
