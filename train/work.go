package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/weighted"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// What a step says of itself, in this order. The metrics follow.
const (
	lossAt = iota
	weightAt
	finiteAt
	normAt
	metricsAt
)

// work issues the ops of a job's steps. A batch of one part is one call. Any other is a call for each part and one for
// the update, so that no trace grows with the number of parts.
type work struct {
	job     *Job
	metrics metrics

	eager               bool
	reduces             bool // with the job's Reducer; each stage's traces depend on that
	whole, part, update stage

	averages copies
	average  stage // which depends on no code of the user's, and so needs no rechecks

	doubts    doubts
	hasTables bool // some parameter has had a row-sparse gradient
}

// A stage is a function that is traced unless steps are eager.
type stage struct {
	body   function.Body
	traced *function.Function
}

func (st stage) call(s *ops.Scope, args ...ops.Handle) []ops.Handle {
	if st.traced == nil {
		return st.body(s, args)
	}
	return st.traced.Call(s, args...)
}

func newWork(job *Job) *work {
	w := &work{job: job, metrics: metrics{weightedOnly: job.WeightedLoss != nil}, doubts: doubts{cleared: map[string]bool{}}}
	w.eager = job.Eager
	w.resetStages()
	return w
}

// resetStages starts without any trace.
func (w *work) resetStages() {
	traced := func(name string, body function.Body) stage {
		return stage{body, function.New(name, body, function.WithRechecks())}
	}
	w.whole, w.part, w.update = traced("training step", w.doWhole), traced("micro-batch", w.doPart), traced("update", w.doUpdate)
	w.average = stage{w.doAverage, function.New("average", w.doAverage)}
	if w.eager {
		w.stopTracing()
	}
}

func (w *work) stopTracing() {
	w.eager = true
	w.whole.traced, w.part.traced, w.update.traced, w.average.traced = nil, nil, nil, nil
}

func (w *work) recheck() {
	for _, st := range []stage{w.whole, w.part, w.update} {
		st.traced.Recheck()
	}
}

// verify fails if a step so far may have run a stale trace.
func (w *work) verify(ctx context.Context) error {
	for _, st := range []stage{w.whole, w.part, w.update} {
		if err := st.traced.Verify(ctx); err != nil {
			return err
		}
	}
	return nil
}

// issue updates the variables, and returns the step's outcome as one vector. It tidies as it goes, so that the devices
// can reuse each buffer as soon as its last op has run.
func (w *work) issue(s *ops.Scope, b batch, parts int, rate float64) ops.Handle {
	if parts == 1 {
		return s.Tidy(func(s *ops.Scope) []ops.Handle {
			return w.whole.call(s, append(b.shard(s), ops.Const(s, rate))...)
		})[0]
	}
	sums := w.accumulate(s, b, parts)
	outcome := s.Tidy(func(s *ops.Scope) []ops.Handle {
		return w.update.call(s, append(slices.Clone(sums), ops.Const(s, rate))...)
	})[0]
	for _, h := range sums {
		h.Release()
	}
	return outcome
}

// partsInBlock is how many parts are added in one chain, whose rounding error grows with its length. A second block
// takes the memory of the gradients once more.
const partsInBlock = 4096

// accumulate returns the lookups of all parts, and then the sums that splitSums takes apart.
func (w *work) accumulate(s *ops.Scope, b batch, count int) []ops.Handle {
	b, parts, err := b.split(s, count)
	if err != nil {
		s.Fail("MicroBatch", err)
		return nil
	}
	if w.eager { // the parts share these reads, where each would leave more for the next to look at
		for _, parameter := range w.job.Optimizer.Parameters() {
			parameter.Read(s)
		}
	}
	w.doubts.begin(count)
	var total, block []ops.Handle
	var looked []lookups
	examples, done := ops.Const(s, float64(b.examples)), 0
	for p := range parts {
		if s.Err() != nil {
			return nil
		}
		var own lookups
		own, block = w.addPart(s, b, p, examples, block)
		looked = append(looked, own)
		done++
		if done%partsInBlock == 0 {
			total, block = addSums(s, total, block), nil
		}
	}
	return append(joinLookups(s, looked), addSums(s, total, block)...)
}

// addPart returns the part's lookups and the next sums, and releases the sums that those replace.
func (w *work) addPart(s *ops.Scope, b batch, p part, examples ops.Handle, sums []ops.Handle) (lookups, []ops.Handle) {
	results := s.Tidy(func(s *ops.Scope) []ops.Handle {
		fields := b.shardPart(s, p)
		next := w.part.call(p.scope(s), slices.Concat(fields, []ops.Handle{{}, examples}, sums)...)
		w.settleDoubt(s, fields)
		return next
	})
	own, next := w.splitLookups(results)
	for i, h := range sums {
		if i >= len(next) || h != next[i] {
			h.Release()
		}
	}
	return own, next
}

// addSums takes over both lists, in which a missing or zero Handle counts as nothing.
func addSums(s *ops.Scope, total, block []ops.Handle) []ops.Handle {
	for i, term := range block {
		switch {
		case i == len(total):
			total = append(total, term)
		case total[i].IsZero():
			total[i] = term
		case !term.IsZero():
			old := total[i]
			total[i] = ops.Add(s.On(term.Device()), old, term)
			old.Release()
			term.Release()
		}
	}
	return total
}

// splitSums takes apart what doPart returns. The weight is each replica's, and a zero Handle unless the loss is weighted.
// Before the first part there is none of them.
func (w *work) splitSums(sums []ops.Handle) (_ backprop.Partial, weight ops.Handle, _ tally) {
	length := 2 * (1 + len(w.job.Optimizer.Parameters()))
	if len(sums) <= length {
		return nil, ops.Handle{}, nil
	}
	return sums[:length], sums[length], sums[length+1:]
}

// doWhole takes the fields and then the learning rate.
func (w *work) doWhole(s *ops.Scope, args []ops.Handle) []ops.Handle {
	fields, rate := args[:len(args)-1], args[len(args)-1]
	if s.Err() != nil {
		return []ops.Handle{rate}
	}
	reports := w.metrics.collect(s, fields[0])
	weight := ops.Fill(s, tensor.Float64, 0) // a weighted loss keeps its own here, which outlives its scope
	defer func() { weight.Release() }()
	partial, own := w.differentiate(s, nil, func(s *ops.Scope) ops.Handle {
		losses, weights := w.job.measureLoss(s, fields)
		if w.job.WeightedLoss != nil {
			mean, total := weighted.Mean(s, losses, weights)
			weight = s.Keep(total)
			return mean
		}
		sum := parallel.Sum(s, losses)
		return ops.Div(s, sum, ops.Scalar(s, sum, float64(losses.Len())))
	})
	loss, whole := w.total(s, partial)
	return w.conclude(s, loss, weight, w.withTables(s, whole, own), reports.addTo(s, nil), rate)
}

// differentiate adds a target and its gradients to those so far.
func (w *work) differentiate(s *ops.Scope, sofar backprop.Partial, target func(*ops.Scope) ops.Handle) (backprop.Partial, lookups) {
	partial, rows := backprop.AddPart(s, sofar, backprop.Mode{Sparse: w.job.Sparse, Own: w.reduces}, target, w.job.Optimizer.Parameters()...)
	if !w.job.Sparse {
		return partial, nil
	}
	return partial, lookupsOf(rows)
}

// doPart takes the fields, a zero Handle, the size of the whole batch and the sums so far. It returns its lookups and the
// next sums. The whole batch's weight is known only after its last part, so a weighted loss is left undivided.
func (w *work) doPart(s *ops.Scope, args []ops.Handle) []ops.Handle {
	if s.Err() != nil {
		return nil
	}
	end := slices.IndexFunc(args, ops.Handle.IsZero)
	fields, examples := args[:end], args[end+1]
	partial, weight, tally := w.splitSums(args[end+2:])
	reports := w.metrics.collect(s, fields[0])
	var kept ops.Handle // each replica's weight, which outlives the scope of the loss
	defer func() { kept.Release() }()
	partial, own := w.differentiate(s, partial, func(s *ops.Scope) ops.Handle {
		var losses, weights ops.Handle
		if w.job.AllowPartStatistics {
			losses, weights = w.job.measureLoss(s, fields)
		} else {
			losses, weights, w.doubts.latest = w.measureWatched(s, reports, fields)
		}
		if w.job.WeightedLoss != nil {
			kept = s.Keep(ownTotal(s, weights))
			return ops.Sum(s, losses)
		}
		each := ops.Fill(s, tensor.Float64, float64(losses.Len()/rowsOf(fields[0])))
		return ops.Div(s, ops.Sum(s, losses), ops.Cast(s, ops.Mul(s, examples, each), losses.DType()))
	})
	switch {
	case kept.IsZero():
	case weight.IsZero():
		weight = ops.Copy(s, kept)
	default:
		weight = ops.Add(s, weight, kept)
	}
	return slices.Concat[[]ops.Handle](own, partial, []ops.Handle{weight}, reports.addTo(s, tally))
}

// doUpdate takes what accumulate returns, and then the learning rate.
func (w *work) doUpdate(s *ops.Scope, args []ops.Handle) []ops.Handle {
	sums, rate := args[:len(args)-1], args[len(args)-1]
	if s.Err() != nil {
		return []ops.Handle{rate}
	}
	looked, sums := w.splitLookups(sums)
	partial, own, tally := w.splitSums(sums)
	loss, whole := w.total(s, partial)
	gradients := w.withTables(s, whole, looked)
	if w.job.WeightedLoss == nil {
		return w.conclude(s, loss, ops.Fill(s, tensor.Float64, 0), gradients, tally, rate)
	}
	weight := parallel.AllReduce(s, own, collective.Sum)
	means := weighted.Divide(s, weight, append(valuesOf(gradients), loss)...)
	for i := range gradients {
		gradients[i].Values = means[i]
	}
	return w.conclude(s, means[len(gradients)], weight, gradients, tally, rate)
}

// conclude applies the whole batch's gradients, and returns the outcome.
func (w *work) conclude(s *ops.Scope, loss, weight ops.Handle, gradients []autodiff.Rows, t tally, rate ops.Handle) []ops.Handle {
	totals := t.totals(s) // here, so that its all-reduce can join that of the gradients
	ownFinite := w.reduce(s, gradients)
	checked := slices.DeleteFunc(valuesOf(gradients), ops.Handle.IsZero)
	if len(checked) == 0 {
		s.Fail("Gradient", invalid.Argument("the loss depends on none of the optimizer's parameters; give it those of this model"))
	}
	norm := ops.Fill(s, tensor.Float64, 0)
	if w.job.MaxGradientNorm > 0 {
		gradients, norm = ClipSparseNorm(s, gradients, w.job.MaxGradientNorm)
		checked = append(checked[:0], norm) // which is finite only if they all are
	}
	finite := ops.Cast(s, ops.AllFinite(s, checked...), tensor.Float64)
	if finite.Type().Kind == customdevice.PerDevice {
		finite = parallel.AllReduce(s, finite, collective.Min)
	}
	if !ownFinite.IsZero() {
		finite = ops.Mul(s, finite, ops.Cast(s, ownFinite, tensor.Float64))
	}
	applyGradients(s, w.job.Optimizer, gradients, rate)

	outcome := append([]ops.Handle{lossAt: ops.Cast(s, loss, tensor.Float64), weightAt: weight, finiteAt: finite, normAt: norm}, totals...)
	return []ops.Handle{vectorOf(s, outcome)}
}

// vectorOf joins scalars, so that one read gives them all.
func vectorOf(s *ops.Scope, scalars []ops.Handle) ops.Handle {
	elements := make([]ops.Handle, len(scalars))
	for i, h := range scalars {
		elements[i] = ops.Reshape(s, h, 1)
	}
	return ops.Concat(s, 0, elements...)
}
