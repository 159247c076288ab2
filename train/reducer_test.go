package train_test

import (
	"context"
	"errors"
	"math"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A reducerFunc is a reducer without state.
type reducerFunc func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle

func (reducerFunc) State() []*variable.Variable { return nil }

func (f reducerFunc) Reduce(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
	return f(s, parameters, gradients)
}

// A withState gives a reducer some variables.
type withState struct {
	reducerFunc
	state []*variable.Variable
}

func (r withState) State() []*variable.Variable { return r.state }

func sumPlainly(s *ops.Scope, _ []*variable.Variable, gradients []ops.Handle) []ops.Handle {
	return parallel.AllReduceAll(s, gradients, collective.Sum)
}

// noting sums plainly, and keeps the names that it was last given.
func noting(names *[]string) reducerFunc {
	return func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
		*names = nil
		for _, p := range parameters {
			*names = append(*names, p.Name())
		}
		return sumPlainly(s, parameters, gradients)
	}
}

func withBFloat16(job train.Job) train.Job {
	job.Reducer = train.BFloat16Reducer()
	return job
}

func withPowerSGD(job train.Job) train.Job {
	job.Reducer = kit.Must(train.NewPowerSGD(context.Background(), job.Optimizer.Parameters(), 2))
	return job
}

var compressions = map[string]func(train.Job) train.Job{"bfloat16": withBFloat16, "PowerSGD": withPowerSGD}

// scalarJob has a loss whose gradient is the example, and subtracts the batch's gradient from w.
func scalarJob(t *testing.T, d customdevice.Device, batch int, examples ...float32) train.Job {
	w := kit.Variable(t, d, "w", float32(0))
	return train.Job{
		Data: kit.Must(dataset.NewTable([]any{examples}, batch)), Optimizer: sgd(t, 0, w), Schedule: train.Constant(1), Epochs: 1,
		Variables: []*variable.Variable{w},
		Loss:      func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Mul(s, in[0], w.Read(s)) },
	}
}

func TestAReducerGetsEachReplicasTermsOverTheWholeBatchsDenominator(t *testing.T) {
	for name, c := range map[string]struct {
		replicas, microBatch int
		weighted             bool
		want                 []float32
	}{
		"uneven shards":      {3, 0, false, []float32{3.0 / 4, 4.0 / 4, 9.0 / 4}},
		"an empty shard":     {5, 0, false, []float32{1.0 / 4, 2.0 / 4, 4.0 / 4, 9.0 / 4, 0}},
		"in parts":           {3, 2, false, []float32{5.0 / 4, 11.0 / 4, 0}},
		"weighted":           {3, 0, true, []float32{5.0 / 16, 16.0 / 16, 81.0 / 16}},
		"weighted, in parts": {3, 2, true, []float32{17.0 / 16, 85.0 / 16, 0}},
		"one replica":        {1, 0, false, []float32{4}},
	} {
		t.Run(name, func(t *testing.T) {
			d := kit.Parallel(t, c.replicas)
			job, seen := scalarJob(t, d, 4, 1, 2, 4, 9), kit.Variable(t, d, "seen", make([]float32, c.replicas))
			if loss := job.Loss; c.weighted {
				job.Loss, job.WeightedLoss = nil, func(s *ops.Scope, in []ops.Handle) nn.Weighted { return nn.Weigh(s, loss(s, in), in[0]) }
			}
			job.MicroBatch, job.Variables = c.microBatch, []*variable.Variable{seen}
			job.Reducer = reducerFunc(func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
				seen.AssignAdd(s, parallel.AllGather(s, gradients[0]))
				return sumPlainly(s, parameters, gradients)
			})
			kit.Equal(t, endingOf(job).Variables[0], kit.Must(tensor.From(c.want)))
		})
	}
}

func TestAReducerThatSumsPlainlyTrainsLikeNone(t *testing.T) {
	dense := []string{"tokens.weight", "out.weight", "out.bias"}
	tagging := func(d customdevice.Device) train.Job { return taggingJob(d, tagged(5)) }
	for _, sparse := range []bool{false, true} {
		for _, microBatch := range []int{0, 2} {
			onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
				plain, own := tagging(d), tagging(d)
				var names []string
				plain.Sparse = sparse
				own.Sparse, own.MicroBatch, own.Eager, own.Reducer = sparse, microBatch, eager, noting(&names)
				kit.Equal(t, endingOf(own), endingOf(plain), toRounding)
				kit.Equal(t, names, map[bool][]string{false: dense, true: dense[1:]}[sparse])
			})
		}
	}
}

func TestAReducerMeetsEveryWayOfUsingAParameter(t *testing.T) {
	job := func(d customdevice.Device) train.Job {
		matrix := [][]float32{{1, 2, 3}, {0, -1, 2}, {3, 1, -2}}
		turned, table := kit.Variable(t, d, "turned", matrix), kit.Variable(t, d, "table", matrix)
		penalized, unused := kit.Variable(t, d, "penalized", matrix), kit.Variable(t, d, "unused", matrix)
		scale, own := kit.Variable(t, d, "scale", float32(1)), kit.Variable(t, d, "own", float32(1), variable.WithValuePerDevice())
		turn := nn.Recompute(nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.MatMul(s, x, ops.Transpose(s, ops.Tanh(s, turned.Read(s))))
		}))
		return train.Job{
			Data: kit.Must(dataset.NewTable(examples(0, 5), 5)), Optimizer: sgd(t, 0.9, turned, table, penalized, unused, scale, own),
			Schedule: train.Constant(0.01), Steps: 3, Sparse: true, Variables: []*variable.Variable{turned, table, penalized, unused, scale},
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
				y := ops.Add(s, turn.Forward(s, in[0]), ops.Gather(s, table.Read(s), 0, ops.Const(s, 1)))
				y = ops.Sub(s, y, ops.Mul(s, scale.Read(s), parallel.Mean(s, y))) // where the replicas have to add up anyway
				return ops.Add(s, ops.Mul(s, own.Read(s), ops.Mul(s, y, y)), ops.Sum(s, ops.Abs(s, penalized.Read(s))))
			},
		}
	}
	onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
		var names []string
		own := job(d)
		own.Eager, own.Reducer = eager, noting(&names)
		kit.Equal(t, endingOf(own), endingOf(job(d)), toRounding)
		kit.Equal(t, names, []string{"turned", "penalized"})
	})
}

func TestWhatAReducerReturnsIsChecked(t *testing.T) {
	type handles = []ops.Handle
	for words, spoil := range map[string]func(s *ops.Scope, sum ops.Handle) handles{
		`2 sums for the gradients of ["w"]`: func(_ *ops.Scope, sum ops.Handle) handles { return handles{sum, sum} },
		`no sum for parameter "w"`:          func(*ops.Scope, ops.Handle) handles { return handles{{}} },
		`"w" is per-device`:                 func(s *ops.Scope, sum ops.Handle) handles { return handles{parallel.Vary(s, sum)} },
		`"w" is float32[], but`:             func(s *ops.Scope, sum ops.Handle) handles { return handles{ops.Reshape(s, sum, 1)} },
		"sum for it is float64":             func(s *ops.Scope, sum ops.Handle) handles { return handles{ops.Cast(s, sum, tensor.Float64)} },
		`"w" cannot be used`: func(_ *ops.Scope, sum ops.Handle) handles {
			sum.Release()
			return handles{sum}
		},
	} {
		onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
			job := scalarJob(t, d, 2, 1, 2)
			job.Eager = eager
			job.Reducer = reducerFunc(func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) handles {
				return spoil(s, sumPlainly(s, parameters, gradients)[0])
			})
			_, err := train.Fit(t.Context(), job)
			kit.Error(t, err, tensor.InvalidArgument, words)
		})
	}
	job := scalarJob(t, kit.CPU(t, 0), 1, 1)
	job.Reducer = withState{sumPlainly, []*variable.Variable{nil}}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "nil variable")
	job.Reducer, job.PlainSteps = nil, -1
	_, err = train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "PlainSteps is -1")
}

func TestAReducerCannotHideAGradientThatIsNotFinite(t *testing.T) {
	for _, limit := range []float64{0, 1} {
		onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
			job, calls := scalarJob(t, d, 2, 1, 1, 1, 0, 1, 1), kit.Variable(t, d, "calls", float32(0))
			loss := job.Loss
			job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Sqrt(s, ops.Add(s, in[0], loss(s, in))) }
			job.Eager, job.MaxGradientNorm = eager, limit
			job.Reducer = withState{func(s *ops.Scope, _ []*variable.Variable, _ []ops.Handle) []ops.Handle {
				calls.AssignAdd(s, kit.Scalar(s, 1))
				return []ops.Handle{kit.Scalar(s, 0)}
			}, []*variable.Variable{calls}}
			_, err := train.Fit(t.Context(), job)
			kit.Error(t, err, tensor.OutOfRange, "step 2: a gradient is not finite")
			kit.Equal(t, scalarOf(calls), 1)

			job.SkipNonFinite = true
			kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Skipped, 1)
			kit.Equal(t, scalarOf(calls), 1+2)
		})
	}
}

func TestWhatOverflowsInAReducerIsNoticed(t *testing.T) {
	d := kit.Parallel(t, 2)
	_, err := train.Fit(t.Context(), withBFloat16(scalarJob(t, d, 1, math.MaxFloat32)))
	kit.Error(t, err, tensor.OutOfRange, "a gradient is not finite")

	job, state := scalarJob(t, d, 1, 1), kit.Variable(t, d, "state", float32(0))
	job.Reducer = withState{func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
		state.Assign(s, ops.Log(s, state.Read(s)))
		return sumPlainly(s, parameters, gradients)
	}, []*variable.Variable{state}}
	_, err = train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.OutOfRange, `"state" is not finite`)
}

func TestTheFirstStepsCanBePlain(t *testing.T) {
	for _, microBatch := range []int{0, 1} {
		onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
			job := inFolder(scalarJob(t, d, 2, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16), t.TempDir())
			job.Eager, job.MicroBatch, job.PlainSteps = eager, microBatch, 2
			job.Reducer = reducerFunc(func(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
				return []ops.Handle{ops.Scale(s, sumPlainly(s, parameters, gradients)[0], 100)}
			})
			for _, job.Steps = range []int{1, 4, 5} { // the count goes on through a resume
				kit.Must(train.Fit(t.Context(), job))
			}
			kit.Equal(t, scalarOf(job.Variables[0]), -(1 + 2 + 400 + 800 + 1600))
		})
	}
}

func TestCompressedJobsGiveTheSameBitsWhereverTheyRun(t *testing.T) {
	for compression, compress := range compressions {
		for name, job := range map[string]maker{"dense": withMomentum.job, "all at once": withAll.job, "sparse": sparseRecipes[1].clickJob} {
			t.Run(compression+", "+name, func(t *testing.T) {
				want := finished(t, compress(job(kit.Parallel(t, 3), false)))
				kit.Equal(t, finished(t, compress(job(kit.Parallel(t, 3), true))), want)
				kit.Equal(t, finished(t, compress(job(logging.New(kit.Over(t, wrapEvery(2, cpus(t, 3))...)), false))), want)
				kit.Equal(t, finished(t, compress(job(kit.Sharding(t, cpus(t, 3)...), false))), want)
				kit.Equal(t, inProcesses(t, []int{1, 2}, func(_ int, d customdevice.Device) string { return finished(t, compress(job(d, false))) }), want)
			})
		}
	}
}

func TestAReducerGetsAllOfAConvolutionalNetworkShardedOrNot(t *testing.T) {
	job := func(d customdevice.Device, reducer train.Reducer) train.Job {
		job := withMomentum.jobOf(d, false, randomExamples(13, 3, 3, 24), func(b *nn.Builder) nn.Layer {
			turned := b.Parameter("turned", nn.Normal(0.1), 160, 32)
			turn := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
				return ops.MatMul(s, x, ops.Transpose(s, ops.Tanh(s, turned.Read(s))))
			})
			conv, norm := nn.NewConv2D(b, "conv", 24, 32, 3), nn.NewBatchNorm(b, "norm", 32)
			kit.Destroy(t, norm.RunningMean, norm.RunningVariance, norm.Batches)
			return nn.Sequential{conv, norm, nn.Flatten(), turn}
		})
		job.Reducer = reducer
		return job
	}
	var names []string
	want := finished(t, job(kit.Parallel(t, 3), noting(&names)))
	kit.Equal(t, names, []string{"turned", "conv.weight", "conv.bias", "norm.weight", "norm.bias"})
	kit.Equal(t, finished(t, job(kit.Sharding(t, cpus(t, 3)...), noting(&names))), want)
}

func TestAPlainDeviceCompressesLikeOneReplica(t *testing.T) {
	for _, compress := range compressions {
		got := finished(t, compress(withMomentum.job(kit.CPU(t, 0), false)))
		kit.Equal(t, got, finished(t, compress(withMomentum.job(kit.Parallel(t, 1), true))))
	}
}

func TestASkippedStepLeavesPowerSGDsStateAlone(t *testing.T) {
	d := kit.Parallel(t, 2)
	w := kit.Variable(t, d, "w", zeros)
	var digests []string
	job := withPowerSGD(train.Job{
		Data: kit.Must(dataset.NewTable([]any{[]float32{1, 2, 3, float32(math.Inf(1)), 5, 6}}, 2)), Optimizer: sgd(t, 0, w),
		Schedule: train.Constant(1), Epochs: 1, SkipNonFinite: true,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle { // whose value stays finite
			return ops.Tanh(s, ops.Mul(s, in[0], ops.Mean(s, ops.Exp(s, w.Read(s)))))
		},
	})
	kit.Destroy(t, job.Reducer.State()...)
	job.AfterStep = func(train.Progress) error {
		digests = append(digests, digestOf(t, job))
		return nil
	}
	kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Skipped, 1)
	kit.Equal(t, []bool{digests[0] == digests[1], digests[1] == digests[2]}, []bool{true, false})
}

func TestAPowerSGDJobResumesToTheSameBitsOnOtherProcesses(t *testing.T) {
	job := func(d customdevice.Device, steps int) train.Job {
		job := withPowerSGD(withAdam.job(d, false))
		job.Steps, job.PlainSteps, job.Schedule = steps, 1, train.Constant(0.01)
		return job
	}
	placements, folder, got := [][]int{{1, 1, 1}, {3}, {2, 1}}, t.TempDir(), ""
	for i, widths := range placements {
		got = inProcesses(t, widths, func(_ int, d customdevice.Device) string {
			own := inFolder(job(d, 2*(i+1)), folder)
			kit.Equal(t, kit.Must(train.Fit(t.Context(), own)).ResumedAt, 2*i)
			return digestOf(t, own)
		}, shardingIf(i == 0))
	}
	kit.Equal(t, got, finished(t, job(kit.Parallel(t, 3), 2*len(placements))))
}

func TestAResumeThatWouldLoseOrInventAReducersStateIsRefused(t *testing.T) {
	fit := func(folder string, replicas, steps int, compress func(train.Job) train.Job) error {
		job := inFolder(compress(withMomentum.job(kit.Parallel(t, replicas), false)), folder)
		defer destroy(job)
		job.Steps = steps
		_, err := train.Fit(t.Context(), job)
		return err
	}
	plain := func(job train.Job) train.Job { return job }
	stateful, stateless := t.TempDir(), t.TempDir()
	kit.OK(t, errors.Join(fit(stateful, 2, 1, withPowerSGD), fit(stateless, 2, 1, plain)))
	kit.Error(t, fit(stateful, 2, 2, plain), tensor.FailedPrecondition, "it had a Reducer with state and now has none")
	kit.Error(t, fit(stateful, 3, 2, withPowerSGD), tensor.InvalidArgument, `"in.weight.residual" is per-device`, "restore it on 2")
	kit.Error(t, fit(stateless, 2, 2, withPowerSGD), tensor.FailedPrecondition, "it had no Reducer with state and now has one")
	kit.OK(t, fit(stateless, 3, 2, withBFloat16))
	kit.OK(t, fit(stateless, 2, 3, plain))
}

func TestProcessesMustAgreeOnTheReducer(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(rank int, d customdevice.Device) bool {
		job := withMomentum.job(d, false)
		job.Reducer = []train.Reducer{train.BFloat16Reducer(), nil}[rank]
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, `the Reducer is "train.bfloat16Reducer" in process 0, and not set in process 1`)

		job.Reducer, job.PlainSteps = train.BFloat16Reducer(), rank
		_, err = train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, `PlainSteps is "0" in process 0, and "1" in process 1`)
		return true
	})
}

func TestExtractedWeightsLackTheReducersState(t *testing.T) {
	for _, d := range []customdevice.Device{kit.Parallel(t, 2), kit.Sharding(t, cpus(t, 2)...)} {
		folder, files := t.TempDir(), t.TempDir()
		job := inFolder(withPowerSGD(withAdam.job(d, false)), folder)
		kit.Must(train.Fit(t.Context(), job))
		extracted, saved := filepath.Join(files, "extracted"), filepath.Join(files, "saved")
		kit.OK(t, variable.ExtractWeights(folder, extracted))
		kit.OK(t, variable.SaveWeights(t.Context(), saved, job.Optimizer.Parameters()))
		kit.Equal(t, kit.Must(dataset.ReadFile(extracted, dataset.ReadSafetensors)), kit.Must(dataset.ReadFile(saved, dataset.ReadSafetensors)))
		kit.OK(t, variable.LoadWeights(t.Context(), filepath.Join(folder, "checkpoint-000000003.safetensors"), job.Optimizer.Parameters()))
		destroy(job)
	}
}

func TestCompressionSavesBytes(t *testing.T) {
	job := func(d customdevice.Device) train.Job { return deepJob(d, 3, 256) }
	plain := trafficOf(t, false, job)
	for name, most := range map[string]float64{"bfloat16": 0.51, "PowerSGD": 0.04} {
		sent := trafficOf(t, false, func(d customdevice.Device) train.Job { return compressions[name](job(d)) })
		ratio := float64(sent) / float64(plain)
		t.Logf("%s sends %d bytes for %d, or %.3f", name, sent, plain, ratio)
		if ratio > most {
			t.Errorf("%s sends %.3f of the bytes, want at most %v", name, ratio, most)
		}
	}
}

func TestCompressedJobsLearnAsWellAsPlainOnes(t *testing.T) {
	lossAfter := func(compress func(train.Job) train.Job) float64 {
		d := kit.Parallel(t, 3)
		job := compress(withMomentum.jobOf(d, false, randomExamples(110, 32), func(b *nn.Builder) nn.Layer {
			return nn.Sequential{nn.NewDense(b, "in", 32, 64), nn.ReLU(), nn.NewDense(b, "out", 64, 10)}
		}))
		defer destroy(job)
		job.Steps, job.Schedule = 300, train.Constant(0.02)
		kit.Must(train.Fit(t.Context(), job))
		return kit.Must(train.Evaluate(t.Context(), d, job.Data, job.Loss))
	}
	plain := lossAfter(func(job train.Job) train.Job { return job })
	for name, compress := range compressions {
		loss := lossAfter(compress)
		t.Logf("%s ends at %.5f, and a plain job at %.5f", name, loss, plain)
		if !(loss < 1.2*plain && plain < 0.2) { // from 2.3
			t.Errorf("%s ends at a loss of %v, and a plain job at %v", name, loss, plain)
		}
	}
}

func TestAReducerAddsNoAllReduceBesidesItsOwn(t *testing.T) {
	for name, want := range map[string]int{"bfloat16": 1, "PowerSGD": 2} {
		count, devices := 0, cpus(t, 2)
		devices[0] = kit.Before(testutil.StopAtNonFinite(devices[0]), "AllReduce", func(context.Context) error {
			count++
			return nil
		})
		job := compressions[name](withMomentum.job(kit.Over(t, devices...), false))
		var counts []int
		job.AfterStep = func(train.Progress) error {
			counts, count = append(counts, count), 0
			return nil
		}
		finished(t, job)
		kit.Equal(t, counts[1:], slices.Repeat([]int{want}, 2))
	}
}
