// Package train has optimizers, and a data-parallel training loop.
//
// The loop is a convenience over public parts. Each of its steps is, in short:
//
//	tape := autodiff.Record(s)
//	loss := parallel.Mean(s, losses(s, parallel.Shard(s, inputs), parallel.Shard(s, labels)))
//	optimizer.Update(s, autodiff.Gradients(tape, loss, optimizer.Parameters()...), rate)
package train

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A Measure gives a number for each example, such as its loss, from the sharded fields of a batch. It may give
// several for each, as for the tokens of a text. It must not reduce over the examples: that is done for it.
type Measure func(s *ops.Scope, fields []ops.Handle) ops.Handle

// A Job says what [Fit] is to do. Set at least one of Epochs and Steps; the job ends at whichever comes first.
type Job struct {
	Device    customdevice.Device
	Data      dataset.Source
	Loss      Measure // its mean over the whole batch is minimized
	Optimizer Optimizer
	Schedule  Schedule
	Epochs    int
	Steps     int
	Seed      uint64 // of the random values that the model draws

	// AfterStep, if set, is called when a step has taken effect. An error from it ends the job.
	AfterStep func(Progress) error
}

// Progress says how far a job has come.
type Progress struct {
	Steps    int     // done so far
	Examples int     // seen so far
	Epoch    int     // of the last step, from 0
	Loss     float64 // of the last step's batch, before its update
}

// Fit trains, and returns how far it came. After an error the variables are as the last good step left them.
// A loss that is not finite is such an error.
func Fit(ctx context.Context, job Job) (Progress, error) {
	var p Progress
	if err := job.check(); err != nil {
		return p, err
	}
	for epoch := 0; job.Epochs == 0 || epoch < job.Epochs; epoch++ {
		before := p.Steps
		for batch, err := range job.Data.Epoch(ctx, epoch) {
			var loss float64
			if err == nil {
				loss, err = job.step(ctx, p.Steps, batch)
			}
			if err != nil {
				return p, fmt.Errorf("step %d: %w", p.Steps+1, err)
			}
			p = Progress{p.Steps + 1, p.Examples + batch.Len(), epoch, loss}
			if job.AfterStep != nil {
				err = job.AfterStep(p)
			}
			if err != nil || p.Steps == job.Steps {
				return p, err
			}
		}
		if p.Steps == before {
			return p, invalid("epoch %d has no batches; give the job some data", epoch+1)
		}
	}
	return p, nil
}

func (job *Job) check() error {
	if job.Device == nil || job.Data == nil || job.Loss == nil || job.Optimizer == nil || job.Schedule == nil {
		return invalid("a job needs a Device, Data, a Loss, an Optimizer and a Schedule")
	}
	if job.Epochs < 0 || job.Steps < 0 || job.Epochs == 0 && job.Steps == 0 {
		return invalid("a job needs a positive number of Epochs or of Steps, not %d and %d", job.Epochs, job.Steps)
	}
	return nil
}

func (job *Job) step(ctx context.Context, number int, batch dataset.Batch) (loss float64, err error) {
	rate := job.Schedule(number)
	if !isFiniteAndNotNegative(rate) {
		return 0, invalid("the schedule gives a learning rate of %v; it must be a finite number, 0 or more", rate)
	}
	var check *lossCheck
	err = ops.Run(ctx, job.Device, func(s *ops.Scope) error {
		check = ops.Attach[lossCheck](s) // before any variable, so that it is asked before they commit
		tape := autodiff.Record(s)
		mean := parallel.Mean(s, measure(s, job.Loss, shard(s, batch)))
		gradients := autodiff.Gradients(tape, mean, job.Optimizer.Parameters()...)
		if !slices.ContainsFunc(gradients, func(g ops.Handle) bool { return !g.IsZero() }) {
			return invalid("the loss depends on none of the optimizer's parameters; give it those of this model")
		}
		job.Optimizer.Update(s, gradients, ops.Const(s, rate))
		check.ctx, check.handle = ctx, s.Keep(ops.Cast(s, mean, tensor.Float64))
		if number > 0 {
			return nil
		}
		// How soon a step's buffers are reused depends on timing. Waiting here makes the first step hold them all,
		// so a job that is short of memory fails now, and never grows later.
		_, err := check.handle.Read(ctx)
		return err
	}, ops.WithSeed(job.Seed, uint64(number)))
	if err != nil {
		return 0, err
	}
	return check.loss, nil
}

// A lossCheck reads the loss when the step is done, and fails it if that is not finite. Reading within the step
// would hold all of its memory until then.
type lossCheck struct {
	ctx    context.Context
	handle ops.Handle
	loss   float64
}

func (c *lossCheck) Finish(err error) error {
	defer c.handle.Release()
	if err != nil {
		return nil
	}
	if c.loss, err = readNumber(c.ctx, c.handle); math.IsNaN(c.loss) || math.IsInf(c.loss, 0) {
		return tensor.Errorf(tensor.OutOfRange, "the loss is %v; lower the learning rate, or look for such values in the data and the weights", c.loss)
	}
	return err
}

func shard(s *ops.Scope, batch dataset.Batch) []ops.Handle {
	fields := make([]ops.Handle, len(batch))
	for i, field := range batch {
		if fields[i] = parallel.Shard(s, field); s.Err() == nil && field.Shape()[0] != batch.Len() {
			s.Fail("Shard", invalid("field %d has %d rows, but field 0 has %d; a batch has one for each example", i, field.Shape()[0], batch.Len()))
		}
	}
	return fields
}

// measure refuses a value that has been reduced already, which would weigh replicas and not examples.
func measure(s *ops.Scope, m Measure, fields []ops.Handle) ops.Handle {
	values := m(s, fields)
	if t := values.Type(); values.Err() == nil && (len(t.Shape()) == 0 || t.Kind == customdevice.Mirrored) {
		return s.Fail("Measure", invalid("the function gave a %v %v; return a value for each example, without reducing them", t.Kind, t))
	}
	return values
}

func readNumber(ctx context.Context, x ops.Handle) (float64, error) {
	t, err := x.Read(ctx)
	if err != nil {
		return 0, err
	}
	return tensor.Item[float64](t)
}
