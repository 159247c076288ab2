package train_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func TestOptimizersAgreeWithPyTorchAndLeaveUnusedParametersAlone(t *testing.T) {
	file := kit.Must(os.ReadFile("testdata/pytorch.safetensors")) // from bench/fixtures.py
	expected := kit.Must(dataset.ReadSafetensors(bytes.NewReader(file)))
	row := func(name string, i int) []float32 { return kit.Must(tensor.View[float32](expected[name]))[4*i:][:4] }
	for name, c := range map[string]struct {
		make    func(context.Context, []*variable.Variable, ...train.Option) (train.Optimizer, error)
		options []train.Option
	}{
		"sgd": {train.NewSGD, nil}, "clipped": {train.NewSGD, nil}, "adam": {train.NewAdam, nil}, "adamw": {train.NewAdamW, nil},
		"momentum":      {train.NewSGD, []train.Option{train.WithMomentum(0.9), train.WithWeightDecay(0.05)}},
		"nesterov":      {train.NewSGD, []train.Option{train.WithMomentum(0.8), train.WithNesterov()}},
		"decaying adam": {train.NewAdam, []train.Option{train.WithBetas(0, 0.9), train.WithEpsilon(0.01), train.WithWeightDecay(0.3)}},
	} {
		t.Run(name, func(t *testing.T) {
			d := kit.Parallel(t, 2)
			var halves []train.Optimizer
			for i := range 2 {
				halves = append(halves, kit.Must(c.make(t.Context(), []*variable.Variable{kit.Variable(t, d, fmt.Sprint(i), row("first", i))}, c.options...)))
			}
			optimizer := kit.Must(train.Combine(halves...))
			kit.Destroy(t, optimizer.State()...)
			for step := range 5 {
				kit.Run(t, d, func(s *ops.Scope) {
					gradients := []ops.Handle{ops.Const(s, row("gradients", 2*step)), ops.Const(s, row("gradients", 2*step+1))}
					if step == 0 || step == 2 {
						gradients[1] = ops.Handle{}
					}
					if name == "clipped" {
						gradients, _ = train.ClipNorm(s, gradients, 2)
					}
					optimizer.Update(s, gradients, ops.Const(s, 0.1))
				})
			}
			for i, p := range optimizer.Parameters() {
				kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, p.Read)), kit.Must(tensor.New(row(name, i))), testutil.TensorsWithin(1e-6, 2e-7))
			}
		})
	}
}

func TestAVelocityDecaysToZeroAndNotToDenormals(t *testing.T) {
	d := kit.CPU(t, 0)
	optimizer := sgd(t, 0.9, kit.Variable(t, d, "w", float32(0)))
	kit.Run(t, d, func(s *ops.Scope) {
		for _, gradient := range []float32{1.2e-38, 0} {
			optimizer.Update(s, []ops.Handle{kit.Scalar(s, gradient)}, ops.Const(s, 1.0))
		}
		kit.Equal(t, kit.Must(optimizer.State()[0].Read(s).Read(t.Context())), tensor.Scalar[float32](0))
	})
}

func TestBadOptimizersAreRefused(t *testing.T) {
	w := []*variable.Variable{kit.Variable(t, kit.CPU(t, 0), "w", 1.0)}
	errorOf := func(_ train.Optimizer, err error) error { return err }
	for words, err := range map[string]error{
		"twice": errorOf(train.NewSGD(t.Context(), append(w, w...))), "listed twice": errorOf(train.Combine(sgd(t, 0, w...), sgd(t, 0, w...))),
		"no betas": errorOf(train.NewSGD(t.Context(), w, train.WithEpsilon(1))), "needs a momentum": errorOf(train.NewSGD(t.Context(), w, train.WithNesterov())),
		"no momentum": errorOf(train.NewAdam(t.Context(), w, train.WithMomentum(1))), "below 1": errorOf(train.NewAdamW(t.Context(), w, train.WithBetas(0, 1))),
		"finite": errorOf(train.NewAdamW(t.Context(), w, train.WithWeightDecay(math.NaN()))),
	} {
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
}

func TestAWarmUpLeadsIntoItsSchedule(t *testing.T) {
	var rates []float64
	for step := range 8 {
		rates = append(rates, train.WarmUp(2, train.Linear(4, 4))(step))
	}
	kit.Equal(t, rates, []float64{2, 4, 4, 3, 2, 1, 0, 0})
}
