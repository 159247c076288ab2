package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/train/progress"
	"github.com/lockstep/lockstep/train/tensorboard"
	"github.com/lockstep/lockstep/variable"
)

// newJob returns all of the job but what it writes to.
func (t *trainer) newJob(training examples) (job train.Job, err error) {
	order := []dataset.Option{t.partition()}
	if t.shuffle {
		order = append(order, dataset.WithShuffle(t.seed))
	}
	if t.shuffleWindow > 0 {
		order = append(order, dataset.WithShuffleWindow(t.shuffleWindow))
	}
	data, err := training.open(t.batch, order...)
	if err != nil {
		return job, err
	}
	job = train.Job{
		Device: t.device, Data: data, Optimizer: t.updater, Schedule: train.Constant(t.rate), Steps: t.steps, Seed: t.seed, Eager: t.eager, Logger: t.logger,
		MicroBatch: t.microBatch, Sparse: t.sparse, MaxGradientNorm: t.clip, Variables: t.network.variables,
		Metadata: t.metadata, Average: train.Average{Decay: t.average},
	}
	job.Validation, err = t.newValidation()
	if err != nil {
		return job, err
	}
	t.setLoss(&job, training.labels.ignores || job.Validation.Data != nil && t.test.labels.ignores)
	if job.Steps == 0 {
		job.Steps = t.epochs * data.Batches()
	}
	if t.schedule == "cosine" {
		job.Schedule = train.Cosine(t.rate, job.Steps)
	}
	job.Settings = t.settings(t.network.fingerprint, training, job.Steps)
	if t.checkpoint != "" {
		job.Checkpoints, job.CheckpointEvery = t.checkpoints(), cmp.Or(t.checkpointEvery, data.Batches())
		job.SaveInBackground = t.backgroundSave
	}
	return job, nil
}

func (t *trainer) fit(ctx context.Context, training examples, log io.Writer) error {
	job, err := t.newJob(training)
	if err != nil {
		return err
	}
	if t.digests != "" {
		job.Digests = io.Discard
	}
	if t.digests != "" && !t.follower {
		file, err := appendToDigests(t.digests)
		if err != nil {
			return fmt.Errorf("--digests: %w", err)
		}
		defer file.Close() //nolint:errcheck // each write has been checked
		job.Digests = file
	}
	var speed speedometer
	job.Monitors = []train.Monitor{speed.observe, progress.Bar(log)}
	if t.tensorboard != "" {
		job.Monitors = append(job.Monitors, tensorboard.Curves(t.tensorboard))
	}
	start := time.Now()
	done, err := train.Fit(ctx, job)
	t.result.Steps, t.result.Loss, t.result.ResumedAtStep = done.Steps, &done.Loss, done.ResumedAt
	t.result.SamplesPerSecond = math.Round(float64(speed.examples) / max(time.Since(start)-speed.validating, time.Microsecond).Seconds())
	t.result.StoppedEarly = done.OutOfPatience
	if t.keepBest {
		t.result.BestStep = done.Best.Step
	}
	t.trained = err == nil
	if spanning, ok := errors.AsType[span.Error](err); ok {
		return fmt.Errorf("the model mixes the examples of a batch, by %s; leave out --micro-batch", spanning.Cause)
	}
	return t.encoding.explainLookup(err)
}

// partition has each rank gather only its own rows of a batch.
func (t *trainer) partition() dataset.Option {
	start, stop := customdevice.Span(t.device)
	return dataset.WithPartition(start, stop, customdevice.Replicas(t.device))
}

func (t *trainer) checkpoints() *variable.Checkpoints {
	return variable.NewCheckpoints(variable.Folder(t.checkpoint), variable.WithLogger(t.logger))
}

// A speedometer counts a run's examples, and the time that was not spent on them.
type speedometer struct {
	examples   int
	validating time.Duration
	last       time.Time // of an event
}

func (s *speedometer) observe(e train.Event) error {
	switch e.Kind {
	case train.Stepped:
		s.examples += e.BatchSize
	case train.Validated:
		s.validating += time.Since(s.last)
	}
	s.last = time.Now()
	return nil
}
