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
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

type trainResult struct {
	Steps            int      `json:"steps"`
	Loss             *float64 `json:"loss"`                // null if no step was taken
	TestAccuracy     *float64 `json:"test_accuracy"`       // null without test data, or for a regression
	TestLoss         *float64 `json:"test_loss,omitempty"` // of --validation
	SamplesPerSecond float64  `json:"samples_per_second"`
	WeightsSHA256    string   `json:"weights_sha256"`
	Kernels          string   `json:"kernels"`
	ResumedAtStep    int      `json:"resumed_at_step"`
}

func (r trainResult) String() string {
	quality := "no test data"
	switch {
	case r.TestAccuracy != nil:
		quality = fmt.Sprintf("test accuracy %.4f", *r.TestAccuracy)
	case r.TestLoss != nil:
		quality = fmt.Sprintf("test loss %.4g", *r.TestLoss)
	case r.Loss != nil:
		quality = fmt.Sprintf("loss %.4g", *r.Loss)
	}
	return fmt.Sprintf("%s after %d steps at %.0f samples/s (%s kernels, weights %.12s)",
		quality, r.Steps, r.SamplesPerSecond, r.Kernels, r.WeightsSHA256)
}

var optimizers = map[string]func(context.Context, []*variable.Variable, ...train.Option) (train.Optimizer, error){
	"sgd": train.NewSGD, "adam": train.NewAdam, "adamw": train.NewAdamW, "adagrad": train.NewAdagrad,
}

// A trainer holds what the flags of a run have been turned into.
type trainer struct {
	*trainFlags
	device  customdevice.Device
	logger  *slog.Logger
	network model
	updater train.Optimizer
	result  trainResult
	trained bool // to the last step

	training, test examples
}

// runOn trains on the device that join makes of this process's replicas.
func (f *trainFlags) runOn(cmd *cobra.Command, replicas []customdevice.Device, join joiner) (err error) {
	var recorded timeline
	if f.trace != "" {
		recorded = recordTimeline(replicas)
	}
	t := trainer{trainFlags: f, logger: loggerTo(cmd.ErrOrStderr())}
	if t.device, err = join(replicas); err != nil {
		return t.explainInterruption(cmd.Context(), err)
	}
	defer t.device.Close() //nolint:errcheck // the results are out by then
	if err := f.checkPaths(f.trains(cmd)); err != nil {
		return err
	}
	training, test, err := f.loadData()
	if err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		defer debug.SetGCPercent(debug.SetGCPercent(gcPercent(training.bytes() + test.bytes() + f.messageBytes())))
	}
	err = t.explainInterruption(cmd.Context(), t.run(cmd, training, test))
	if recorded != nil {
		err = errors.Join(err, recorded.save(f.trace, cmd.ErrOrStderr()))
	}
	return err
}

// messageBytes is about what a rank of a sharded job has in flight.
func (f *trainFlags) messageBytes() int {
	if f.shard && f.isRank() {
		return 40 << 20
	}
	return 0
}

// gcPercent returns the GOGC for a heap that is nearly all buffers. At Go's default, the little garbage of each step would
// in time double the process's size; but a fifth of a small heap fills every few steps, and each collection stalls one.
func gcPercent(dataBytes int) int {
	const (
		garbageBytes     = 10 << 20
		least, goDefault = 20, 100
	)
	return min(max(100*garbageBytes/max(dataBytes, 1), least), goDefault)
}

func (t *trainer) run(cmd *cobra.Command, training, test arrays) (err error) {
	ctx, trains := cmd.Context(), t.trains(cmd)
	if err := train.Retry(ctx, t.device, nil, t.logger, func() error { return t.prepare(ctx, trains) }); err != nil {
		return err
	}
	t.training, err = training.examples(t.network.inputs, t.label, t.loss)
	if err != nil && t.data == "" {
		return fmt.Errorf("without --data the examples are Fashion-MNIST's: %w", err)
	}
	if err != nil {
		return err
	}
	if t.test, err = test.examples(t.network.inputs, t.label, t.loss); err != nil {
		return err
	}
	if trains {
		if err := t.fit(ctx, t.training, cmd.ErrOrStderr()); err != nil {
			return err
		}
	}
	err = train.Retry(ctx, t.device, t.network.variables, t.logger, func() error {
		if err := t.save(ctx); err != nil {
			return err
		}
		return t.evaluate(ctx, t.test)
	})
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
	if t.network, err = t.openModel(ctx); err != nil {
		return err
	}
	if t.shard && !slices.ContainsFunc(t.network.variables, (*variable.Variable).Sharded) {
		t.logger.WarnContext(ctx, "--shard divides nothing: it needs several replicas, and a weight of more than about 4,096 elements")
	}
	if t.init != "" {
		if err := variable.LoadWeights(ctx, t.init, t.network.variables, variable.WithRenaming(withoutBatchCounts)); err != nil {
			return fmt.Errorf("--init %w", err)
		}
	}
	if trains {
		return t.makeOptimizer(ctx)
	}
	if t.checkpoint != "" {
		restored, err := t.checkpoints().Restore(ctx, t.network.variables, variable.WithOthersIgnored())
		if err != nil {
			return fmt.Errorf("--checkpoint %q: %w", t.checkpoint, err)
		}
		t.result.Steps, t.result.ResumedAtStep = restored.Step, restored.Step
	}
	return nil
}

// withoutBatchCounts skips what PyTorch's batch norms have and ONNX's do not.
func withoutBatchCounts(name string) string {
	if strings.HasSuffix("."+name, ".num_batches_tracked") {
		return ""
	}
	return name
}

func (t *trainer) makeOptimizer(ctx context.Context) error {
	trained, err := nn.Without(t.network.variables, t.freeze...)
	if err != nil {
		return fmt.Errorf("--freeze: %w", err)
	}
	if !slices.ContainsFunc(trained, (*variable.Variable).Trainable) {
		return fmt.Errorf("%q has no weights left to train; to get its outputs, use lockstep run", t.model)
	}
	options := []train.Option{train.WithWeightDecay(t.weightDecay)}
	if t.optimizer == "sgd" {
		options = append(options, train.WithMomentum(t.momentum))
	}
	t.updater, err = optimizers[t.optimizer](ctx, trained, options...)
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
		Device: t.device, Data: data, Optimizer: t.updater, Schedule: train.Constant(t.rate), Steps: t.steps, Seed: t.seed, Eager: t.eager, Logger: t.logger,
		MicroBatch: t.microBatch, Sparse: t.sparse, MaxGradientNorm: t.clip, Variables: t.network.variables,
	}
	job.Loss, job.WeightedLoss = t.measure(training, objectives[t.loss].loss)
	if job.Steps == 0 {
		job.Steps = t.epochs * data.Batches()
	}
	if t.schedule == "cosine" {
		job.Schedule = train.Cosine(t.rate, job.Steps)
	}
	if job.Settings = t.settings(t.network.fingerprint, training, job.Steps); t.checkpoint != "" {
		job.Checkpoints, job.CheckpointEvery = t.checkpoints(), cmp.Or(t.checkpointEvery, data.Batches())
		job.SaveInBackground = t.backgroundSave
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
	display := newDisplay(log, job.Steps, data.Batches())
	defer display.close()
	job.AfterStep = display.update
	start := time.Now()
	done, err := train.Fit(ctx, job)
	t.result.Steps, t.result.Loss, t.result.ResumedAtStep = done.Steps, &done.Loss, done.ResumedAt
	t.result.SamplesPerSecond = rate(display.seen, time.Since(start))
	t.trained = err == nil
	if spanning, ok := errors.AsType[span.Error](err); ok {
		return fmt.Errorf("the model mixes the examples of a batch, by %s; leave out --micro-batch", spanning.Cause)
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
	if err := variable.WriteWeights(ctx, hash, t.network.variables); err != nil {
		return err
	}
	t.result.WeightsSHA256 = hex.EncodeToString(hash.Sum(nil))
	switch {
	case t.out == "":
		return nil
	case isONNX(t.out):
		return t.network.save(ctx, t.out)
	}
	return variable.SaveWeights(ctx, t.out, t.network.variables)
}

func (t *trainer) evaluate(ctx context.Context, test examples) error {
	if test.labels == nil {
		return nil
	}
	data, err := dataset.NewTable(test.fields(), cmp.Or(min(t.microBatch, t.batch), t.batch), t.partition())
	if err != nil {
		return err
	}
	meanOf := func(c comparison) (*float64, error) {
		plain, weighted := t.measure(test, c)
		if plain == nil {
			mean, err := train.EvaluateWeighted(ctx, t.device, data, weighted)
			return &mean, err
		}
		mean, err := train.Evaluate(ctx, t.device, data, plain)
		return &mean, err
	}
	objective := objectives[t.loss]
	if objective.correct != nil {
		if t.result.TestAccuracy, err = meanOf(objective.correct); err != nil {
			return err
		}
	}
	if t.validation == "" && objective.correct != nil {
		return nil
	}
	t.result.TestLoss, err = meanOf(objective.loss)
	if err == nil && (math.IsNaN(*t.result.TestLoss) || math.IsInf(*t.result.TestLoss, 0)) {
		return fmt.Errorf("the loss on the test data is %v; look for numbers in it that are not finite", *t.result.TestLoss)
	}
	return err
}
