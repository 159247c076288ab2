package train_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
)

// allMetrics takes logits and labels. Its AUC is that of class 1 against the rest.
func allMetrics(s *ops.Scope, in []ops.Handle) nn.Weighted {
	logits, labels := in[0], in[1]
	loss := nn.WeightedCrossEntropy(s, logits, labels)
	train.ReportWeighted(s, "accuracy", nn.Weigh(s, train.Correct(s, logits, labels), loss.Weights()))
	train.ReportAUC(s, "auc", ops.Slice(s, logits, 1, 1, 2), ops.Where(s, ops.Greater(s, labels, ops.Const(s, 1)), ops.Const(s, 0), labels))
	train.ReportWeighted(s, "top 2", nn.Weigh(s, train.CorrectInTop(s, logits, labels, 2), loss.Weights()))
	train.ReportPerplexity(s, "perplexity", loss)
	return loss
}

// byDefinition is allMetrics in plain Go.
func byDefinition(logits [][4]float64, labels []int) map[string]float64 {
	var count, loss, first, topTwo, pairs, ordered float64
	for i, row := range logits {
		if labels[i] == nn.IgnoredLabel {
			continue
		}
		sum, place := 0.0, 0
		for class, logit := range row {
			sum += math.Exp(logit)
			if logit > row[labels[i]] || logit == row[labels[i]] && class < labels[i] {
				place++
			}
		}
		count, loss = count+1, loss+math.Log(sum)-row[labels[i]]
		first, topTwo = first+float64(1-min(place, 1)), topTwo+float64(1-place/2)
		for j, other := range logits {
			if labels[i] == 1 && labels[j] != 1 && labels[j] != nn.IgnoredLabel {
				pairs, ordered = pairs+1, ordered+0.5+max(min(row[1]-other[1], 0.5), -0.5)
			}
		}
	}
	return map[string]float64{"loss": loss / count, "perplexity": math.Exp(loss / count), "accuracy": first / count, "top 2": topTwo / count, "auc": ordered / pairs}
}

func TestMetricsAreThoseOfAllTheExamplesHoweverTheyAreDivided(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	logits, labels := make([][4]float64, 41), make([]int, 41)
	for i := range logits {
		for class := range logits[i] {
			logits[i][class] = float64(random.IntN(4)) // with many ties
		}
		labels[i] = []int{0, 1, 2, 3, nn.IgnoredLabel}[random.IntN(5)]
	}
	want := byDefinition(logits, labels)
	check := func(got map[string]float64) {
		t.Helper()
		kit.Equal(t, got, want, testutil.TensorsWithin(1e-12, 0))
		for _, exact := range []string{"accuracy", "top 2", "auc"} {
			kit.Equal(t, got[exact], want[exact])
		}
	}
	for _, size := range []int{1, 5, 100} {
		for _, microBatch := range []int{0, 2} {
			evaluate := func(d customdevice.Device, fields []any, options ...dataset.Option) map[string]float64 {
				job := train.Job{Device: d, WeightedLoss: allMetrics, MicroBatch: microBatch}
				return kit.Must(job.Evaluate(context.Background(), kit.Must(dataset.NewTable(fields, size, options...))))
			}
			check(evaluate(kit.CPU(t, 0), []any{logits, labels}))
			check(evaluate(kit.Over(t, kit.CPU(t, 0), &kit.CopyOnly{}, kit.CPU(t, 2)), []any{logits, labels}, dataset.WithShuffle(1)))
			check(inProcesses(t, []int{1, 2}, func(_ int, d customdevice.Device) map[string]float64 {
				start, stop := customdevice.Span(d)
				return evaluate(d, []any{logits, labels}, dataset.WithPartition(start, stop, 3))
			}))
			check(inProcesses(t, []int{2, 1}, func(process int, d customdevice.Device) map[string]float64 {
				start, stop := []int{0, 7}[process], []int{7, 41}[process]
				return evaluate(d, []any{logits[start:stop], labels[start:stop]}, dataset.WithLocalData())
			}))
		}
	}
}

func TestTheEndsOfAnAUC(t *testing.T) {
	evaluate := func(scores, labels any) (map[string]float64, error) {
		job := train.Job{Device: kit.Parallel(t, 2), Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			train.ReportAUC(s, "auc", in[0], in[1])
			return ops.FillLike(s, in[0], 1)
		}}
		return job.Evaluate(t.Context(), kit.Must(dataset.NewTable([]any{scores, labels}, 2)))
	}
	inf := math.Inf(1)
	kit.Equal(t, kit.Must(evaluate([]float64{-inf, 0, inf}, []bool{false, true, true}))["auc"], 1)
	kit.Equal(t, kit.Must(evaluate([]float64{3, 3, 3}, []float32{0, 1, 1}))["auc"], 0.5)
	kit.Equal(t, math.IsNaN(kit.Must(evaluate([]float64{0, math.NaN(), 1}, []int{0, 1, 1}))["auc"]), true)
	kit.Equal(t, kit.Must(evaluate([]float64{1, 2}, []int{1, 1})), map[string]float64{"loss": 1})
	_, err := evaluate([]float64{1, 2}, []int{1, 2})
	kit.Error(t, err, tensor.InvalidArgument, `"auc" has the label 2`)
	_, err = evaluate([][2]float64{{1, 2}, {3, 4}}, []int{0, 1})
	kit.Error(t, err, tensor.InvalidArgument, "one score for each label")
}

func TestATrainingStepHasAPerplexityButNoAUC(t *testing.T) {
	logits, labels := [][4]float64{{1, 0, 2, 3}, {0, 2, 1, 1}, {1, 1, 0, 5}}, []int{0, 1, 3}
	job := taggingJob(cpu.New(0), kit.Must(dataset.NewTable([]any{logits, labels}, 3)))
	job.WeightedLoss = func(s *ops.Scope, in []ops.Handle) nn.Weighted {
		return allMetrics(s, in).Add(s, ops.Cast(s, ops.Sum(s, job.Variables[0].Read(s)), tensor.Float64))
	}
	want := byDefinition(logits, labels)
	delete(want, "auc")
	delete(want, "loss")
	kit.Equal(t, endingOf(job).Progress.Metrics, want, testutil.TensorsWithin(1e-12, 0))
}

func TestTopKOfMoreThanTheClassesIsAlwaysCorrect(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		logits := ops.Const(s, [][][]float32{{{1, 2}, {2, 1}, {0, 0}}})
		labels := ops.Const(s, [][]int32{{0, 0, nn.IgnoredLabel}})
		kit.Is(t, train.CorrectInTop(s, logits, labels, 5), [][]bool{{true, true, false}})
		kit.Is(t, train.CorrectInTop(s, logits, labels, 1), [][]bool{{false, true, false}})
	})
	for words, k := range map[string]int{"k is 0": 0, "one integer class number": 1} {
		kit.Refused(t, kit.CPU(t, 0), func(s *ops.Scope) {
			train.CorrectInTop(s, ops.Const(s, [][]float32{{1, 2}}), ops.Const(s, []int{0, 1}), k)
		}, words)
	}
}

func TestTheOneLogitOfABinaryClassifierIsNotTakenForOneClass(t *testing.T) {
	kit.Refused(t, kit.CPU(t, 0), func(s *ops.Scope) { train.Correct(s, ops.Const(s, [][]float32{{-2}, {3}}), ops.Const(s, []int{0, 1})) }, "binary classifier")
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		kit.Is(t, train.Correct(s, ops.Const(s, [][]float32{{-2}}), ops.Const(s, []int{0})), []bool{true})
	})
}

func TestEvaluatingChangesNoVariable(t *testing.T) {
	d := kit.Parallel(t, 2)
	calls := kit.Variable(t, d, "calls", 0.0)
	job := train.Job{Device: d, Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
		calls.AssignAdd(s, ops.Const(s, 1.0))
		return in[0]
	}}
	data := kit.Must(dataset.NewTable([]any{slices.Repeat([]float32{2}, 5)}, 2))
	kit.Equal(t, kit.Must(job.Evaluate(t.Context(), data)), map[string]float64{"loss": 2})
	kit.Equal(t, kit.Must(ops.Eval(t.Context(), nil, calls.Read)), tensor.Scalar(0.0))
}
