package train_test

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
)

// A rig is a job on tracked replicas, one of which fails its nth call once it is armed.
type rig struct {
	train.Job
	trackers []*testutil.Tracker
	armed    atomic.Bool
	struck   atomic.Pointer[string]
}

// A rigging makes a job on some replicas.
type rigging func(t *testing.T, replicas []customdevice.Device) train.Job

func newRig(t *testing.T, newJob rigging, eager bool, victim, n int, fault customdevice.Interceptor) *rig {
	r, nth := &rig{}, testutil.AtCall(n)
	var replicas []customdevice.Device
	for i := range 3 {
		r.trackers = append(r.trackers, testutil.TrackBuffers(cpu.New(i)))
		replicas = append(replicas, r.trackers[i])
	}
	replicas[victim] = testutil.Inject(replicas[victim], func(c customdevice.Call) bool {
		return r.armed.Load() && nth(c) && r.struck.CompareAndSwap(nil, new(c.Name()))
	}, fault)
	t.Cleanup(func() {
		for _, tracker := range r.trackers {
			kit.OK(t, tracker.Err())
		}
	})
	r.Job = newJob(t, replicas)
	r.Steps, r.Eager = 1, eager
	kit.Must(train.Fit(t.Context(), r.Job)) // so that the optimizer has state to lose
	return r
}

func (r *rig) live() (counts []int) {
	for _, tracker := range r.trackers {
		counts = append(counts, tracker.Live())
	}
	return counts
}

// everywhere returns the job's variables on every replica.
func everywhere(t *testing.T, job train.Job) (values []*tensor.Tensor) {
	kit.Run(t, job.Device, func(s *ops.Scope) {
		for _, v := range append(job.Optimizer.State(), job.Optimizer.Parameters()...) {
			for _, part := range parallel.Unpack(s, v.Read(s)) {
				values = append(values, kit.Must(part.Read(t.Context())))
			}
		}
	})
	return values
}

func TestAFaultInAnyCallOfAStepLeavesNoTrace(t *testing.T) {
	dense := func(t *testing.T, replicas []customdevice.Device) train.Job {
		job, _ := xorJob(t, kit.Over(t, replicas...))
		return job
	}
	t.Run("eager", func(t *testing.T) { sweepFaults(t, dense, true, kit.Size(1, 6)) })
	t.Run("traced", func(t *testing.T) { sweepFaults(t, dense, false, kit.Size(1, 6)) })
}

func TestAFaultInAnyCallOfASparseOrShardedStepLeavesNoTrace(t *testing.T) {
	for name, over := range map[string]func(testing.TB, ...customdevice.Device) *parallel.Device{"whole": kit.Over, "sharded": kit.Sharding} {
		sparse := func(t *testing.T, replicas []customdevice.Device) train.Job {
			job := recipe{optimizer: train.NewAdagrad, clip: 0.1}.jobOf(over(t, replicas...), false, clickData(11), func(b *nn.Builder) nn.Layer {
				return nn.Sequential{nn.NewEmbeddingBag(b, "table", clickRows, 12), nn.NewDense(b.WithBias(false), "out", 12, 700)}
			})
			job.Sparse = true
			t.Cleanup(func() { destroy(job) })
			return job
		}
		stride := kit.Size(6, 48)
		if kit.Long() {
			stride = 1
		}
		t.Run(name+", eager", func(t *testing.T) { sweepFaults(t, sparse, true, stride) })
		t.Run(name+", traced", func(t *testing.T) { sweepFaults(t, sparse, false, stride) })
	}
}

// sweepFaults strikes every call with every fault on every replica if the stride is 1. Up to 6 they take turns, and every call is
// still struck.
func sweepFaults(t *testing.T, newJob rigging, eager bool, stride int) {
	undisturbed := newRig(t, newJob, eager, 0, 0, testutil.Fail(nil))
	before := everywhere(t, undisturbed.Job)
	kit.Must(train.Fit(t.Context(), undisturbed.Job))
	after, cause := everywhere(t, undisturbed.Job), errors.New("the injected cause")

	// sweep reports whether the step has an nth call.
	sweep := func(victim, n int, fault customdevice.Interceptor) (reached bool) {
		synctest.Test(t, func(t *testing.T) { // which fails if a goroutine is left
			r := newRig(t, newJob, eager, victim, n, fault)
			live := r.live()
			r.armed.Store(true)
			done, err := train.Fit(t.Context(), r.Job)
			r.armed.Store(false)
			if reached = r.struck.Load() != nil; reached {
				kit.Error(t, err, cause, *r.struck.Load(), fmt.Sprintf("CPU:%d (replica %[1]d of 3)", victim))
				kit.Equal(t, r.live(), live)
				err = nil
			}
			if done.Steps == 0 { // or else the fault came after the step, in the check of its weights
				kit.Equal(t, everywhere(t, r.Job), before)
				_, err = train.Fit(t.Context(), r.Job)
			}
			kit.OK(t, err)
			kit.Equal(t, everywhere(t, r.Job), after)
		})
		return reached && !t.Failed()
	}
	for i, fault := range []customdevice.Interceptor{testutil.Fail(cause), testutil.Panic(cause)} {
		for victim := range 3 {
			n := 1 + (3*i+victim)%stride
			for sweep(victim, n, fault) {
				n += stride
			}
			if n < 40 {
				t.Fatalf("the sweep of replica %d ended at call %d", victim, n)
			}
		}
	}
}
