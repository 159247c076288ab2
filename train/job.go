// Package train has optimizers, and a data-parallel training loop.
//
// The loop is a convenience, and you can write your own. Each of its steps is, in short:
//
//	s = s.In(ops.Training) // in an ops.Run with ops.WithSeed(seed, step)
//	tape := autodiff.Record(s)
//	loss := parallel.Mean(s, losses(s, parallel.Shard(s, inputs), parallel.Shard(s, labels)))
//	optimizer.Update(s, autodiff.Gradients(tape, loss, optimizer.Parameters()...), rate)
package train

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// A Measure gives a number for each example, such as its loss, from the sharded fields of a batch. It may give
// several for each, as for the tokens of a text. It must not reduce over the examples: that is done for it.
type Measure func(s *ops.Scope, fields []ops.Handle) ops.Handle

// A WeightedMeasure is a [Measure] whose mean is over weights, as when some tokens are padding.
type WeightedMeasure func(s *ops.Scope, fields []ops.Handle) nn.Weighted

// A Job says what [Fit] is to do. Set at least one of Epochs and Steps; the job ends at whichever comes first.
type Job struct {
	Data      dataset.Source
	Loss      Measure // its mean over the whole batch is minimized
	Optimizer Optimizer
	Schedule  Schedule
	Epochs    int
	Steps     int
	Seed      uint64 // of the random values that the model draws

	// WeightedLoss takes the place of Loss, and all that is said of that holds for it. Its mean has one denominator, over
	// all replicas and micro-batches. A batch with no weight at all has a loss and a gradient of 0, which the optimizer
	// takes like any other: momentum and weight decay go on.
	WeightedLoss WeightedMeasure

	// The rest are optional.

	// Validation evaluates the model at intervals, and can keep its best weights, stop early and lower the rate.
	Validation Validation
	// Average keeps a running average of the weights, to validate and to end with.
	Average Average
	// Monitors show or record how the job goes.
	Monitors []Monitor

	// Device is where the steps run. The default is that of the optimizer's first parameter.
	Device customdevice.Device

	// MicroBatch is the most examples that the replicas together work on at a time. A larger batch is done in
	// even parts, to the same result unless the model has batch normalization. Loss sees one part at a time, so it is
	// refused if its values or its metrics depend on a sum, maximum or the like over the examples, or on their
	// count by parallel.Rows. A mean that is only added to them is not refused, since it gives the same result.
	MicroBatch int
	// AllowPartStatistics says that those are meant to span only the part, as batch normalization's do.
	AllowPartStatistics bool
	// Sparse gives a row-sparse gradient to each parameter that is only looked up, as an embedding's table is. A step then
	// exchanges and changes only the rows that it has used: see [SparseOptimizer].
	Sparse bool
	// Reducer adds up the replicas' dense gradients in place of the plain all-reduce, as [BFloat16Reducer] and
	// [NewPowerSGD] do with fewer bytes. The loss and the metrics are always summed plainly.
	Reducer Reducer
	// PlainSteps is how many of the job's first steps do without the Reducer, since those may suffer most from compression.
	PlainSteps int
	// MaxGradientNorm has the whole batch's gradient clipped, by [ClipNorm].
	MaxGradientNorm float64
	// SkipNonFinite has a step whose loss or gradient is not finite change nothing, where it would end the job.
	// It still counts as a step, and so advances the schedule.
	SkipNonFinite bool
	// AllowNonFiniteWeights lets the optimizer's parameters and state be saved, and the job succeed, with more
	// infinities and NaNs than they began with. Other variables may always hold those.
	AllowNonFiniteWeights bool
	// Eager has each step call Loss and issue its ops one by one. Without it steps are traced, as in package function,
	// and give the same bits sooner. So Loss must not depend on Go values that change. The job looks for that from time
	// to time, and before it saves or ends. It turns to eager steps by itself if it finds that at once, or if Loss
	// cannot be traced.
	Eager bool
	// AfterStep is called after each step, before any checkpoint of it. An error from it ends the job: as if it had
	// finished for [ErrStop], and otherwise with nothing more saved, even if it is the context's error. A job that
	// was stopped trains on from its checkpoint when it is run again.
	AfterStep func(Progress) error

	// Digests gets a line from [variable.WriteDigests] for the state at which a run begins, and after each step and its
	// AfterStep. That reads all that a checkpoint would hold. Only the first process writes, but all must set it.
	Digests io.Writer

	// Logger is told when a lost machine is made up for, and when Sparse has no effect. The default is [slog.Default].
	Logger *slog.Logger

	// Checkpoints is where the job resumes from, if there is a checkpoint. It saves one every CheckpointEvery steps, if
	// that is set, and when it finishes or its context ends. A second job is refused while this one has them.
	Checkpoints     *variable.Checkpoints
	CheckpointEvery int
	// SaveInBackground has the steps go on while those periodic checkpoints are written, for up to twice the variables' memory.
	// A save that fails ends the job at a later step.
	SaveInBackground bool
	// Variables are saved besides the optimizer's and the reducer's. Give all that nn.Build returned. Those that are state, as
	// running statistics are, also belong to the best weights and to the average.
	Variables []*variable.Variable
	// Settings are saved too, and must be the same when the job resumes, and in all its processes.
	// Give whatever would make it another job.
	Settings map[string]string
	// Metadata is what the weights need to be of use, such as a vocabulary. It must stay the same, as Settings must, but may be large.
	// [variable.ReadMetadata] reads it from a checkpoint, and [variable.ExtractWeights] keeps it. The key "train" is taken.
	Metadata map[string]string
}

// ErrStop is what a job's AfterStep returns to end it early.
var ErrStop = errors.New("the job was stopped early")

// Progress says how far a job has come, counting the runs that it has resumed.
type Progress struct {
	Steps     int // done so far
	Skipped   int // of those, as not finite
	ResumedAt int // of those, before this run
	Examples  int // seen so far

	// These are of the last step.
	Epoch        int // from 0
	BatchSize    int
	Rate         float64            // the learning rate
	Loss         float64            // before the update
	Weight       float64            // the loss's denominator, if the job has a WeightedLoss
	GradientNorm float64            // before clipping, if the job clips
	Metrics      map[string]float64 // from [Report] and the like

	// These are of the job's [Validation].
	Validation    Evaluation // the last one
	Best          Evaluation // the last one that was an improvement
	OutOfPatience bool       // the job has ended because its Patience ran out
}

// clone is for users' code, which must not be able to change the metrics by which the job decides.
func (p Progress) clone() Progress {
	p.Metrics, p.Validation.Metrics, p.Best.Metrics = maps.Clone(p.Metrics), maps.Clone(p.Validation.Metrics), maps.Clone(p.Best.Metrics)
	return p
}

func (job *Job) check(ctx context.Context) error {
	switch {
	case ctx == nil:
		return invalid.Argument("a job needs a context")
	case job.Data == nil:
		return invalid.Argument("the job has no Data; make some with dataset.NewTable")
	case job.checkLoss() != nil:
		return job.checkLoss()
	case job.Optimizer == nil || len(job.Optimizer.Parameters()) == 0:
		return invalid.Argument("the job has no Optimizer, or that has no parameters; make one with train.NewSGD")
	case job.Schedule == nil:
		return invalid.Argument("the job has no Schedule; give one such as train.Constant(0.01)")
	case job.Epochs < 0 || job.Steps < 0 || job.Epochs == 0 && job.Steps == 0:
		return invalid.Argument("a job needs a positive number of Epochs or of Steps, not %d and %d", job.Epochs, job.Steps)
	case job.MicroBatch < 0 || job.CheckpointEvery < 0 || !(job.MaxGradientNorm >= 0):
		return invalid.Argument("MicroBatch is %d, CheckpointEvery %d and MaxGradientNorm %v; none may be negative", job.MicroBatch, job.CheckpointEvery, job.MaxGradientNorm)
	case job.PlainSteps < 0:
		return invalid.Argument("PlainSteps is %d; it must be 0 or more", job.PlainSteps)
	case slices.Contains(job.reducerState(), nil):
		return invalid.Argument("the Reducer's State has a nil variable; list only those that it has made")
	case job.CheckpointEvery > 0 && job.Checkpoints == nil:
		return invalid.Argument("CheckpointEvery is set, but there is nowhere to save; set Checkpoints")
	case job.Metadata[stateKey] != "":
		return invalid.Argument("the job's Metadata has the key %q, under which checkpoints hold its progress; choose another", stateKey)
	}
	if err := cmp.Or(job.Validation.check(), job.Average.check()); err != nil {
		return err
	}
	first := job.Optimizer.Parameters()[0]
	if job.Device = cmp.Or(job.Device, first.Device()); job.Device != first.Device() && driver.Widths(job.Device) != nil {
		return invalid.Argument("parameter %q is not on the job's Device; build the model on that very device, after wrapping it", first.Name())
	}
	return nil
}

func (job *Job) checkLoss() error {
	switch {
	case job.Loss == nil && job.WeightedLoss == nil:
		return invalid.Argument("the job has no Loss; give a function that returns each example's")
	case job.Loss != nil && job.WeightedLoss != nil:
		return invalid.Argument("the job has both a Loss and a WeightedLoss; give one")
	}
	return nil
}
