package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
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

	TestMetrics  map[string]float64 `json:"test_metrics,omitempty"` // of --metrics and --watch
	BestStep     int                `json:"best_step,omitempty"`    // whose weights --keep-best has kept
	StoppedEarly bool               `json:"stopped_early,omitempty"`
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
	for _, name := range slices.Sorted(maps.Keys(r.TestMetrics)) {
		quality += fmt.Sprintf(", %s %.4f", name, r.TestMetrics[name])
	}
	if r.BestStep > 0 {
		quality += fmt.Sprintf(", with the weights of step %d,", r.BestStep)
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
	metadata       map[string]string // says how data become the model's inputs, and is saved with it
	encoding       *encoding         // nil until a table has been read

	inheritsEncoder bool // from the model, --init or the checkpoint, and so learns none
	namesLabel      bool // with --label, even if that has the default's value
}

// runOn trains on the device that join makes of this process's replicas.
func (f *trainFlags) runOn(cmd *cobra.Command, replicas []customdevice.Device, join joiner) (err error) {
	var recorded timeline
	if f.trace != "" {
		recorded = recordTimeline(replicas)
	}
	t := trainer{trainFlags: f, logger: loggerTo(cmd.ErrOrStderr()), namesLabel: cmd.Flag("label").Changed}
	if t.device, err = join(replicas); err != nil {
		return t.explainInterruption(cmd.Context(), err)
	}
	defer t.device.Close() //nolint:errcheck // the results are out by then
	if err := f.checkPaths(f.trains(cmd)); err != nil {
		return err
	}
	training, test, err := f.openData(cmd)
	if err != nil {
		return err
	}
	defer f.tuneGC(training.arrays.bytes() + test.arrays.bytes())()
	err = t.explainInterruption(cmd.Context(), t.run(cmd, training, test))
	if recorded != nil {
		err = errors.Join(err, recorded.save(f.trace, cmd.ErrOrStderr()))
	}
	return err
}

func (t *trainer) run(cmd *cobra.Command, training, test dataSet) (err error) {
	ctx, trains := cmd.Context(), t.trains(cmd)
	if err := train.Retry(ctx, t.device, nil, t.logger, func() error { return t.prepare(ctx, trains) }); err != nil {
		return err
	}
	t.training, err = t.examplesOf(ctx, training)
	if err != nil && t.data == "" {
		return fmt.Errorf("without --data the examples are Fashion-MNIST's: %w", err)
	}
	if err != nil {
		return err
	}
	t.test, err = t.examplesOf(ctx, test)
	if err != nil {
		return err
	}
	if t.encoding != nil { // only now is the size of a table known
		defer t.tuneGC(t.training.bytes() + t.test.bytes())()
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
			return fmt.Errorf("--init %w", inFlagTerms(err))
		}
	}
	t.inheritMetadata(ctx, trains)
	if trains {
		return t.makeOptimizer(ctx)
	}
	if t.checkpoint != "" {
		restored, err := t.checkpoints().Restore(ctx, t.network.variables, variable.WithOthersIgnored())
		if err != nil {
			return fmt.Errorf("--checkpoint %q: %w", t.checkpoint, err)
		}
		t.result.Steps, t.result.ResumedAtStep = restored.Step, restored.Step
		t.adoptMetadata(restored.Metadata)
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

func (t *trainer) save(ctx context.Context) error {
	hash, metadata := sha256.New(), t.weightsMetadata()
	if err := variable.WriteWeightsWith(ctx, hash, t.network.variables, metadata); err != nil {
		return err
	}
	t.result.WeightsSHA256 = hex.EncodeToString(hash.Sum(nil))
	switch {
	case t.out == "":
		return nil
	case isONNX(t.out):
		return t.network.save(ctx, t.out, t.metadata)
	}
	return variable.SaveWeightsWith(ctx, t.out, t.network.variables, metadata)
}

func (t *trainer) evaluate(ctx context.Context, test examples) error {
	if test.open == nil {
		return nil
	}
	data, err := t.testBatches(test)
	if err != nil {
		return err
	}
	job := train.Job{Device: t.device}
	t.setLoss(&job, test.labels.ignores)
	metrics, err := job.Evaluate(ctx, data)
	if err != nil {
		return err
	}
	if value, found := metrics[accuracy]; found {
		t.result.TestAccuracy = &value
	}
	for _, name := range t.extraMetrics() {
		value, found := metrics[name]
		if !found || !isFinite(value) { // which JSON has no form for
			t.logger.WarnContext(ctx, "a metric has no finite value on the test data, and is left out", "name", name)
			continue
		}
		if t.result.TestMetrics == nil {
			t.result.TestMetrics = map[string]float64{}
		}
		t.result.TestMetrics[name] = value
	}
	if t.validation == "" && t.result.TestAccuracy != nil {
		return nil
	}
	t.result.TestLoss = new(metrics["loss"])
	if !isFinite(metrics["loss"]) {
		return fmt.Errorf("the loss on the test data is %v; look for numbers in it that are not finite", metrics["loss"])
	}
	return nil
}

func (t *trainer) testBatches(test examples) (source, error) {
	return test.open(cmp.Or(min(t.microBatch, t.batch), t.batch), t.partition())
}

func isFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }
