package train_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// onRanks runs a program as each process of a job. A job of one has a plain device.
func onRanks(t *testing.T, ranks int, program func(rank int, d customdevice.Device)) {
	if ranks == 1 {
		program(0, cpu.New(0))
		return
	}
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		for rank, transport := range testutil.MemoryTransports(ranks) {
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1)))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				program(rank, d)
			})
		}
		processes.Wait()
	})
}

// slopeJob has one weight, whose gradient is always 8, and three steps that make one epoch.
func slopeJob(d customdevice.Device, store variable.Store, options ...variable.Option) (train.Job, *variable.Variable) {
	w := kit.Must(variable.New(context.Background(), d, "w", float32(0), options...))
	job := train.Job{
		Data: kit.Must(dataset.NewTable([]any{slices.Repeat([]float32{8}, 6)}, 2)), Schedule: train.Constant(1), Steps: 3,
		Optimizer: kit.Must(train.NewSGD(context.Background(), []*variable.Variable{w})),
		Loss:      func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Mul(s, in[0], w.Read(s)) },
	}
	if store != nil {
		job.Checkpoints = variable.NewCheckpoints(store)
	}
	return job, w
}

func scalarOf(v *variable.Variable) float32 {
	return kit.Must(tensor.Item[float32](kit.Must(ops.Eval(context.Background(), nil, v.Read))))
}

func filesIn(folder string) (names []string) {
	for _, entry := range kit.Must(os.ReadDir(folder)) {
		names = append(names, entry.Name())
	}
	return names
}

func TestAHookThatIsCutShortByTheContextSavesNothingMore(t *testing.T) {
	cause := errors.New("preempted")
	for _, c := range []struct {
		ranks, failing, every int
		errorOf               func(context.Context) error
	}{{1, 0, 0, context.Context.Err}, {1, 0, 1, context.Cause}, {2, 0, 2, context.Context.Err}, {3, 2, 1, context.Context.Err}} {
		folder := t.TempDir()
		onRanks(t, c.ranks, func(rank int, d customdevice.Device) {
			for _, cut := range []bool{true, false} {
				ctx, cancel := context.WithCancelCause(context.Background())
				job, w := slopeJob(d, variable.Folder(folder))
				average := kit.Must(variable.New(ctx, d, "average", float32(0)))
				job.Variables, job.CheckpointEvery = []*variable.Variable{average}, c.every
				job.AfterStep = func(p train.Progress) error {
					if cut && p.Steps == 2 {
						cancel(cause)
						return map[int]error{c.failing: c.errorOf(ctx)}[rank]
					}
					return ops.Run(ctx, d, func(s *ops.Scope) error {
						average.Assign(s, ops.Scale(s, ops.Add(s, average.Read(s), w.Read(s)), 0.5))
						return nil
					})
				}
				_, err := train.Fit(ctx, job)
				cancel(nil)
				if cut && tensor.CodeOf(err) != tensor.Canceled && !errors.Is(err, cause) || !cut && (err != nil || scalarOf(average) != -17) {
					t.Errorf("rank %d of %d, cut %t: got %v and an average of %v", rank, c.ranks, cut, err, scalarOf(average))
				}
			}
		})
	}
}

func TestALastUpdateThatOverflowsIsNeitherSavedNorASuccess(t *testing.T) {
	for name, end := range map[string]func(*train.Job, context.CancelFunc){
		"steps":       func(*train.Job, context.CancelFunc) {},
		"eager":       func(j *train.Job, _ context.CancelFunc) { j.Eager, j.MicroBatch = true, 1 },
		"epochs":      func(j *train.Job, _ context.CancelFunc) { j.Steps, j.Epochs, j.CheckpointEvery = 0, 1, 2 },
		"midway":      func(j *train.Job, _ context.CancelFunc) { j.Steps = 9 },
		"skipping on": func(j *train.Job, _ context.CancelFunc) { j.Steps, j.CheckpointEvery, j.SkipNonFinite = 9, 2, true },
		"unsaved":     func(j *train.Job, _ context.CancelFunc) { j.Checkpoints, j.CheckpointEvery = nil, 0 },
		"stopped": func(j *train.Job, _ context.CancelFunc) {
			j.Steps, j.CheckpointEvery = 9, 2
			j.AfterStep = func(p train.Progress) error { return map[int]error{3: train.ErrStop}[p.Steps] }
		},
		"interrupted": func(j *train.Job, cancel context.CancelFunc) {
			j.Steps, j.CheckpointEvery = 9, 2
			j.AfterStep = func(p train.Progress) error {
				if p.Steps == 3 {
					cancel()
				}
				return nil
			}
		},
	} {
		for ranks := 1; ranks <= 2; ranks++ {
			folder, want := t.TempDir(), []string{"checkpoint-000000002.safetensors"}
			onRanks(t, ranks, func(_ int, d customdevice.Device) {
				ctx, cancel := context.WithCancel(context.Background())
				defer cancel()
				job, _ := slopeJob(d, nil)
				job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(variable.Folder(folder), variable.WithNewestKept(1)), 1
				job.Schedule = func(step int) float64 { return map[int]float64{2: 1e39}[step] }
				end(&job, cancel)
				_, err := train.Fit(ctx, job)
				kit.Error(t, err, tensor.OutOfRange, `"w" is not finite`)
			})
			if name != "unsaved" {
				kit.Equal(t, filesIn(folder), want)
			}
		}
	}
}

func TestOverflowIsFoundInOptimizerStateAndOnOneReplica(t *testing.T) {
	job, w := slopeJob(cpu.New(0), nil)
	job.Data, job.Optimizer = kit.Must(dataset.NewTable([]any{[]float32{1e30}}, 1)), kit.Must(train.NewAdam(t.Context(), []*variable.Variable{w}))
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.OutOfRange, `"w.exp_avg_sq"`)

	onRanks(t, 2, func(_ int, d customdevice.Device) {
		job, _ := slopeJob(d, nil, variable.WithValuePerDevice())
		job.Data, job.Schedule, job.Steps = kit.Must(dataset.NewTable([]any{[]float32{1, 1e30}}, 2)), train.Constant(1e30), 1
		_, err := train.Fit(context.Background(), job)
		kit.Error(t, err, tensor.OutOfRange, `"w"`)
	})
}

func TestInfinitiesThatAreMeantAreKept(t *testing.T) {
	infinity := float32(math.Inf(1))
	d, folder := kit.Parallel(t, 2), t.TempDir()
	bias, best := kit.Variable(t, d, "bias", []float32{0, -infinity, 0, 0}), kit.Variable(t, d, "best", float32(0))
	job := train.Job{
		Data: kit.Must(dataset.NewTable([]any{[2][4]float32{}, []int{0, 0}}, 2)), Optimizer: sgd(t, 0.9, bias), Schedule: train.Constant(1),
		Checkpoints: variable.NewCheckpoints(variable.Folder(folder)), CheckpointEvery: 1, Variables: []*variable.Variable{best},
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, ops.Add(s, in[0], bias.Read(s)), in[1])
		},
	}
	assigning := func(v *variable.Variable, value any) func(train.Progress) error {
		return func(train.Progress) error {
			return kit.Try(t, d, func(s *ops.Scope) { v.Assign(s, ops.Const(s, value)) })
		}
	}
	job.AfterStep = assigning(best, infinity)
	for job.Steps = 1; job.Steps <= 2; job.Steps++ {
		kit.Must(train.Fit(t.Context(), job))
	}
	for _, worse := range [][]float32{{0, -infinity, -infinity, 0}, {0, infinity - infinity, 0, 0}} {
		job.AfterStep = assigning(bias, worse)
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.OutOfRange, `"bias"`, "AllowNonFiniteWeights")
	}
	job.AllowNonFiniteWeights = true
	kit.Must(train.Fit(t.Context(), job))
}

func TestLookingForOverflowCostsNothingInEachStep(t *testing.T) {
	checks := func(steps int) int {
		d := logging.New(cpu.New(0), logging.WithFilter(func(e logging.Entry) bool { return e.Name == "AllFinite" }))
		job, _ := slopeJob(d, nil)
		job.Steps, job.Eager = steps, true
		kit.Must(train.Fit(t.Context(), job))
		return len(d.Record())
	}
	kit.Equal(t, checks(30)-checks(10), 20) // those of the gradients
}

// An opaqueStore is a folder as a job in another process would use it, if it had no locks.
type opaqueStore struct{ variable.Store }

func TestASecondJobOnOneStoreIsRefusedBeforeItTrains(t *testing.T) {
	folder := t.TempDir()
	shared := &opaqueStore{variable.Folder(t.TempDir())}
	for _, stores := range [][2]variable.Store{{variable.Folder(folder), variable.Folder(folder + string(filepath.Separator))}, {shared, shared}} {
		first, _ := slopeJob(cpu.New(0), stores[0])
		second, w := slopeJob(cpu.New(0), stores[1])
		first.CheckpointEvery, second.Steps = 1, 4
		first.AfterStep = func(p train.Progress) error {
			_, err := train.Fit(t.Context(), second)
			kit.Error(t, err, tensor.FailedPrecondition, "another job")
			kit.Error(t, second.Checkpoints.Save(t.Context(), 7, nil, nil), tensor.FailedPrecondition, "another job")
			if p.Steps == 1 {
				kit.Equal(t, scalarOf(w), 0)
			} else {
				kit.Equal(t, kit.Must(second.Checkpoints.Restore(t.Context(), []*variable.Variable{w})).Step, p.Steps-1)
			}
			return nil
		}
		kit.Must(train.Fit(t.Context(), first))
		kit.Equal(t, kit.Must(train.Fit(t.Context(), second)).ResumedAt, 3)
	}
	kit.Equal(t, len(filesIn(folder)), 3)
}

func TestAllRanksOfASecondJobAreRefused(t *testing.T) {
	store := variable.Folder(t.TempDir())
	first, _ := slopeJob(cpu.New(0), store)
	first.AfterStep = func(train.Progress) error {
		onRanks(t, 2, func(_ int, d customdevice.Device) {
			second, _ := slopeJob(d, store)
			_, err := train.Fit(context.Background(), second)
			kit.Error(t, err, tensor.FailedPrecondition, "another job")
		})
		return train.ErrStop
	}
	kit.Must(train.Fit(t.Context(), first))
}

func TestWithoutLocksTheJobThatSavesSecondFails(t *testing.T) {
	for _, steps := range []int{2, 3, 4} {
		folder := variable.Folder(t.TempDir())
		slow, w := slopeJob(cpu.New(0), &opaqueStore{folder})
		quick, _ := slopeJob(cpu.New(0), &opaqueStore{folder})
		quick.Steps, quick.Schedule = steps, train.Constant(10)
		slow.AfterStep = func(train.Progress) error {
			_, err := train.Fit(t.Context(), quick)
			return err
		}
		_, err := train.Fit(t.Context(), slow)
		kit.Error(t, err, tensor.FailedPrecondition, "another job has saved")
		kit.Must(slow.Checkpoints.Restore(t.Context(), []*variable.Variable{w}))
		kit.Equal(t, scalarOf(w), float32(-80*steps))
	}
}

func TestAJobThatPanicsUnlocksItsCheckpoints(t *testing.T) {
	job, _ := slopeJob(cpu.New(0), variable.Folder(t.TempDir()))
	func() {
		defer func() { kit.Equal(t, recover(), "in the hook") }()
		job := job
		job.AfterStep = func(train.Progress) error { panic("in the hook") }
		kit.Must(train.Fit(t.Context(), job))
	}()
	kit.Must(train.Fit(t.Context(), job))
}

type readOnlyStore struct{ variable.Store }

func (readOnlyStore) Write(context.Context, string, func(io.Writer) error) error {
	return fs.ErrPermission
}

func TestAStoreThatCannotBeWrittenIsFoundBeforeTheFirstStepUnlessThereIsNone(t *testing.T) {
	for ranks := 1; ranks <= 2; ranks++ {
		folder := variable.Folder(t.TempDir())
		onRanks(t, ranks, func(_ int, d customdevice.Device) {
			fit := func(store variable.Store, epochs int) (float32, error) {
				job, w := slopeJob(d, store)
				job.Steps, job.Epochs, job.CheckpointEvery = 0, epochs, 3
				_, err := train.Fit(context.Background(), job)
				return scalarOf(w), err
			}
			w, err := fit(readOnlyStore{folder}, 1)
			kit.Error(t, err, tensor.PermissionDenied, "cannot be saved")
			kit.Equal(t, w, 0)
			kit.Must(fit(folder, 1))
			kit.Equal(t, kit.Must(fit(readOnlyStore{folder}, 1)), -24)
			w, err = fit(readOnlyStore{folder}, 2)
			kit.Error(t, err, tensor.PermissionDenied)
			kit.Equal(t, w, -24)
		})
	}
}

// A pickyStore takes only checkpoints.
type pickyStore struct{ variable.Store }

func (p pickyStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	if filepath.Ext(name) != ".safetensors" {
		return errors.New("that is no checkpoint")
	}
	return p.Store.Write(ctx, name, write)
}

// An archive never replaces or deletes a file.
type archive struct{ variable.Store }

func (a archive) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	if slices.Contains(kit.Must(a.List(ctx)), name) {
		return fs.ErrExist
	}
	return a.Store.Write(ctx, name, write)
}

func (archive) Delete(context.Context, string) error { return fs.ErrPermission }

func TestAStoreThatTakesCheckpointsIsNotRefusedForWhatElseItForbids(t *testing.T) {
	for ranks := 1; ranks <= 2; ranks++ {
		for _, store := range []variable.Store{pickyStore{variable.Folder(t.TempDir())}, archive{variable.Folder(t.TempDir())}} {
			onRanks(t, ranks, func(_ int, d customdevice.Device) {
				for epochs := 1; epochs <= 2; epochs++ {
					job, w := slopeJob(d, store)
					job.Steps, job.Epochs = 0, epochs
					progress, err := train.Fit(context.Background(), job)
					kit.Equal(t, []any{err, progress.ResumedAt, scalarOf(w)}, []any{nil, 3 * (epochs - 1), float32(-24 * epochs)})
				}
			})
		}
	}
}

// A twiceStore writes each file twice, as one that retries an upload does.
type twiceStore struct{ variable.Store }

func (r twiceStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	if err := write(io.Discard); err != nil {
		return err
	}
	return r.Store.Write(ctx, name, write)
}

func TestProcessesSaveThroughAStoreOfTheUsersOwn(t *testing.T) {
	store := twiceStore{variable.Folder(t.TempDir())}
	onRanks(t, 3, func(_ int, d customdevice.Device) {
		ctx := context.Background()
		for range 2 {
			job, w := slopeJob(d, store)
			job.Variables = []*variable.Variable{kit.Must(variable.New(ctx, d, "own", float32(0), variable.WithValuePerDevice()))}
			_, err := train.Fit(ctx, job)
			kit.Equal(t, []any{err, scalarOf(w)}, []any{nil, float32(-24)})
		}
	})
}

// A gatedStore holds each checkpoint back until it is given an outcome.
type gatedStore struct {
	variable.Store
	outcomes chan error
}

func (g gatedStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	if strings.HasPrefix(name, "checkpoint-") {
		if err := <-g.outcomes; err != nil {
			return err
		}
	}
	return g.Store.Write(ctx, name, write)
}

func TestStepsGoOnWhileASnapshotIsSavedInTheBackground(t *testing.T) {
	for name, newJob := range map[string]maker{"dense": withAdam.job, "sparse": withAdam.clickJob} {
		t.Run(name, func(t *testing.T) {
			job, store := newJob(kit.Parallel(t, 2), false), gatedStore{variable.Folder(t.TempDir()), make(chan error, 2)}
			defer destroy(job)
			job.Checkpoints, job.CheckpointEvery, job.SaveInBackground = variable.NewCheckpoints(store), 2, true
			var want string
			job.AfterStep = func(p train.Progress) error {
				if p.Steps == 2 {
					want = digestOf(t, job)
				}
				if p.Steps == 3 { // its update has been written by the time of the digest
					kit.Equal(t, digestOf(t, job) != want, true)
					store.outcomes <- nil
					store.outcomes <- syscall.ENOSPC
				}
				return nil
			}
			_, err := train.Fit(t.Context(), job)
			kit.Error(t, err, syscall.ENOSPC, "step 3")
			kit.Equal(t, kit.Must(job.Checkpoints.Restore(t.Context(), variablesOf(job))).Step, 2)
			kit.Equal(t, digestOf(t, job), want)
		})
	}
}

func TestABackgroundSaveThatFailsEndsTheJob(t *testing.T) {
	job, store := withAdam.job(kit.Parallel(t, 2), false), gatedStore{variable.Folder(t.TempDir()), make(chan error, 1)}
	defer destroy(job)
	store.outcomes <- syscall.ENOSPC
	job.Checkpoints, job.CheckpointEvery, job.SaveInBackground, job.Steps = variable.NewCheckpoints(store), 2, true, 100
	p, err := train.Fit(t.Context(), job)
	kit.Error(t, err, syscall.ENOSPC, "step 2")
	kit.Equal(t, p.Steps <= 4, true)
}

func TestOnlyABackgroundSaveThatLosesItsDeviceIsPassedOver(t *testing.T) {
	outage := tensor.Errorf(tensor.Unavailable, "connection reset")
	for _, onDevice := range []bool{true, false} {
		var armed atomic.Bool
		cut := make(chan struct{})
		// As a dropped connection does, this fails the step and names no call.
		d := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			if call.Method != customdevice.MethodDownload || !armed.Swap(false) {
				return next(ctx, call)
			}
			defer close(cut)
			call.Site.Step.Fail(outage)
			return nil, context.Canceled
		})
		var log strings.Builder
		job, store := withAdam.job(d, false), gatedStore{variable.Folder(t.TempDir()), make(chan error, 2)}
		job.Checkpoints, job.CheckpointEvery, job.SaveInBackground = variable.NewCheckpoints(store), 2, true
		job.Logger = slog.New(slog.NewTextHandler(&log, nil))
		job.AfterStep = func(p train.Progress) error {
			switch {
			case p.Steps < 3:
			case onDevice:
				armed.Store(true)
				close(store.outcomes)
				<-cut
			default:
				store.outcomes <- outage
			}
			return nil
		}
		_, err := train.Fit(t.Context(), job)
		if onDevice {
			kit.OK(t, err)
			kit.Equal(t, strings.Count(log.String(), "a checkpoint was not saved"), 1)
			kit.Equal(t, kit.Must(job.Checkpoints.Restore(t.Context(), variablesOf(job))).Step, 3)
		} else {
			kit.Error(t, err, tensor.Unavailable, "step 2")
		}
		destroy(job)
	}
}

// A timedStore says when each checkpoint has been written.
type timedStore struct {
	variable.Store
	written chan time.Time
}

func (s timedStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	err := s.Store.Write(ctx, name, write)
	if strings.HasPrefix(name, "checkpoint-") {
		s.written <- time.Now()
	}
	return err
}

// BenchmarkBackgroundSave saves 1 GiB of weights and Adam's state. It reports by how much of the save's time the next step
// starts later than others do.
func BenchmarkBackgroundSave(b *testing.B) {
	const layers, width, savedStep = 22, 2020, 4
	var delays []float64
	for b.Loop() {
		job, store := deepJob(kit.Parallel(b, 2), layers, width), timedStore{variable.Folder(b.TempDir()), make(chan time.Time, 2)}
		job.Checkpoints, job.CheckpointEvery, job.SaveInBackground, job.Steps = variable.NewCheckpoints(store), savedStep, true, savedStep+2
		var begun, ended []time.Time
		var written time.Time
		job.Schedule = func(int) float64 { begun = append(begun, time.Now()); return 1e-3 }
		job.AfterStep = func(p train.Progress) error {
			if ended = append(ended, time.Now()); p.Steps == savedStep+1 {
				written = <-store.written
			}
			return nil
		}
		kit.Must(train.Fit(b.Context(), job))
		destroy(job)
		delay := begun[savedStep].Sub(ended[savedStep-1]) - begun[savedStep-1].Sub(ended[savedStep-2])
		delays = append(delays, delay.Seconds()/written.Sub(ended[savedStep-1]).Seconds())
	}
	b.ReportMetric(slices.Sorted(slices.Values(delays))[len(delays)/2], "delay/save")
}

func TestExtractedWeightsHaveAllVariablesButTheStateOfOurOptimizers(t *testing.T) {
	for _, r := range []recipe{withMomentum, withAdam, {optimizer: train.NewAdagrad}} {
		d, folder := kit.Parallel(t, 2), t.TempDir()
		all := []*variable.Variable{
			kit.Variable(t, d, "embed", []float32{1}), kit.Variable(t, d, "embed.scale", []float32{2}),
			kit.Variable(t, d, "clicks", 1, variable.WithoutTraining()), kit.Variable(t, d, "clicks.sum", 2, variable.WithoutTraining()),
			kit.Variable(t, d, "clicks.step", 0.5, variable.WithoutTraining()),
			kit.Variable(t, d, "own", []float32{3}, variable.WithValuePerDevice()),
		}
		state := kit.Must(r.optimizer(t.Context(), all, r.options...)).State()
		kit.Destroy(t, state...)
		kit.OK(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), 1, slices.Concat(all, state), nil))
		kit.OK(t, variable.ExtractWeights(folder, filepath.Join(folder, "weights")))
		kit.OK(t, variable.LoadWeights(t.Context(), filepath.Join(folder, "weights"), all))
	}
}
