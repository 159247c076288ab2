package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

type trainResult struct {
	Steps            int      `json:"steps"`
	Loss             *float64 `json:"loss"` // null if no step was taken
	TestAccuracy     float64  `json:"test_accuracy"`
	SamplesPerSecond float64  `json:"samples_per_second"`
	WeightsSHA256    string   `json:"weights_sha256"`
	Kernels          string   `json:"kernels"`
	ResumedAtStep    int      `json:"resumed_at_step"`
}

func (r trainResult) String() string {
	return fmt.Sprintf("test accuracy %.4f after %d steps at %.0f samples/s (%s kernels, weights %.12s)",
		r.TestAccuracy, r.Steps, r.SamplesPerSecond, r.Kernels, r.WeightsSHA256)
}

// A trainer holds what the flags of a run have been turned into.
type trainer struct {
	*trainFlags
	device     customdevice.Device
	logger     *slog.Logger
	network    nn.Layer
	parameters []*variable.Variable
	optimizer  train.Optimizer
	result     trainResult
}

// runOn trains on the device that join makes of this process's replicas.
func (f *trainFlags) runOn(cmd *cobra.Command, replicas []customdevice.Device, join joiner) (err error) {
	var recorded timeline
	if f.trace != "" {
		recorded = recordTimeline(replicas)
	}
	device, err := join(replicas)
	if err != nil {
		return err
	}
	defer device.Close() //nolint:errcheck // the results are out by then
	if err := f.checkPaths(f.trains(cmd)); err != nil {
		return err
	}
	training, test, err := loadData(f.data)
	if err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		defer debug.SetGCPercent(debug.SetGCPercent(gcPercent(training.bytes() + test.bytes())))
	}
	t := trainer{trainFlags: f, device: device, logger: loggerTo(cmd.ErrOrStderr())}
	if err = t.run(cmd, training, test); recorded != nil {
		err = errors.Join(err, recorded.save(f.trace, cmd.ErrOrStderr()))
	}
	return err
}

// gcPercent returns the GOGC for a heap that is nearly all data. At Go's default, the little garbage of each step would
// in time double the process's size; but a fifth of a small heap fills every few steps, and each collection stalls one.
func gcPercent(dataBytes int) int {
	const (
		garbageBytes     = 10 << 20
		least, goDefault = 20, 100
	)
	return min(max(100*garbageBytes/dataBytes, least), goDefault)
}

func (t *trainer) run(cmd *cobra.Command, training, test examples) error {
	ctx, trains := cmd.Context(), t.trains(cmd)
	err := train.Retry(ctx, t.device, nil, t.logger, func() error { return t.prepare(ctx, trains) })
	if err == nil && trains {
		err = t.fit(ctx, training, cmd.ErrOrStderr())
	}
	if err == nil {
		err = train.Retry(ctx, t.device, t.parameters, t.logger, func() error {
			if err := t.save(ctx); err != nil {
				return err
			}
			return t.evaluate(ctx, test)
		})
	}
	if err != nil {
		return err
	}
	if t.cluster != nil {
		t.result.Kernels = kernelsOf(t.cluster) // a worker may have come back as another release
	}
	return printResult(cmd, t.result)
}

// prepare makes the model, and an optimizer if it is to be trained.
func (t *trainer) prepare(ctx context.Context, trains bool) (err error) {
	if t.result.Kernels, err = t.kernelsInUse(ctx); err != nil {
		return err
	}
	if t.network, t.parameters, err = nn.Build(ctx, t.device, t.seed, models[t.model]); err != nil {
		return err
	}
	if t.init != "" {
		if err := variable.LoadWeights(ctx, t.init, t.parameters); err != nil {
			return fmt.Errorf("--init %w", err)
		}
	}
	if trains {
		t.optimizer, err = train.NewSGD(ctx, t.parameters, train.WithMomentum(t.momentum))
	} else if t.checkpoint != "" {
		restored, err := t.checkpoints().Restore(ctx, t.parameters, variable.WithOthersIgnored())
		if err != nil {
			return fmt.Errorf("--checkpoint %q: %w", t.checkpoint, err)
		}
		t.result.Steps, t.result.ResumedAtStep = restored.Step, restored.Step
	}
	return err
}

func (t *trainer) fit(ctx context.Context, training examples, log io.Writer) error {
	order := []dataset.Option{t.partition()}
	if t.shuffle {
		order = append(order, dataset.WithShuffle(t.seed))
	}
	data, err := dataset.NewTable(training.fields(), t.batch, order...)
	if err != nil {
		return err
	}
	job := train.Job{
		Device: t.device, Data: data, Optimizer: t.optimizer, Schedule: train.Constant(t.rate), Steps: t.steps, Seed: t.seed, Eager: t.eager, Logger: t.logger,
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, t.network.Forward(s, fields[0]), fields[1])
		},
	}
	if job.Steps == 0 {
		job.Steps = t.epochs * data.Batches()
	}
	if t.schedule == "cosine" {
		job.Schedule = train.Cosine(t.rate, job.Steps)
	}
	if job.Settings = t.settings(training, job.Steps); t.checkpoint != "" {
		job.Checkpoints, job.CheckpointEvery = t.checkpoints(), cmp.Or(t.checkpointEvery, data.Batches())
	}
	display := newDisplay(log, job.Steps, data.Batches())
	defer display.close()
	job.AfterStep = display.update
	start := time.Now()
	done, err := train.Fit(ctx, job)
	t.result.Steps, t.result.Loss, t.result.ResumedAtStep = done.Steps, &done.Loss, done.ResumedAt
	t.result.SamplesPerSecond = rate(display.seen, time.Since(start))
	switch interrupted := cancellation.Only(ctx, err); {
	case interrupted && t.checkpoint != "":
		return fmt.Errorf("interrupted after step %d, which is saved in %q; run the same command to go on", done.Steps, t.checkpoint)
	case interrupted:
		return fmt.Errorf("interrupted after step %d; with --checkpoint, a run can go on from there", done.Steps)
	}
	return err
}

// partition has each rank gather only its own rows of a batch.
func (t *trainer) partition() dataset.Option {
	start, stop := customdevice.Span(t.device)
	return dataset.WithPartition(start, stop, customdevice.Replicas(t.device))
}

func (t *trainer) checkpoints() *variable.Checkpoints {
	return variable.NewCheckpoints(variable.Folder(t.checkpoint), variable.WithLogger(t.logger))
}

func rate(examples int, elapsed time.Duration) float64 {
	return math.Round(float64(examples) / max(elapsed, time.Microsecond).Seconds())
}

func (t *trainer) save(ctx context.Context) error {
	hash := sha256.New()
	if err := variable.WriteWeights(ctx, hash, t.parameters); err != nil {
		return err
	}
	t.result.WeightsSHA256 = hex.EncodeToString(hash.Sum(nil))
	if t.out == "" {
		return nil
	}
	return variable.SaveWeights(ctx, t.out, t.parameters)
}

func (t *trainer) evaluate(ctx context.Context, test examples) error {
	data, err := dataset.NewTable(test.fields(), t.batch, t.partition())
	if err != nil {
		return err
	}
	t.result.TestAccuracy, err = train.Evaluate(ctx, t.device, data, func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		return train.Correct(s, t.network.Forward(s, fields[0]), fields[1])
	})
	return err
}
