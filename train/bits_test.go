package train_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// The hashes in this file hold for all kernels and architectures. A new one needs a new arithmetic.Revision.

func TestAdamHasTheSameBitsEverywhere(t *testing.T) {
	for name, c := range map[string]struct {
		make    func(context.Context, []*variable.Variable, ...train.Option) (train.Optimizer, error)
		options []train.Option
		hash    string
	}{
		"Adam":     {train.NewAdam, nil, "bd3b2aba7fc7138c"},
		"AdamW":    {train.NewAdamW, nil, "f8ff118086a319bc"},
		"decaying": {train.NewAdam, []train.Option{train.WithBetas(0, 0.95), train.WithWeightDecay(0.3)}, "098bc139fc43f496"},
	} {
		const length = 37
		d, source := kit.CPU(t, 0), rand.NewPCG(1, 2)
		parameters := []*variable.Variable{kit.Variable(t, d, "single", make([]float32, length)), kit.Variable(t, d, "double", make([]float64, length))}
		optimizer := kit.Must(c.make(t.Context(), parameters, c.options...))
		kit.Destroy(t, optimizer.State()...)
		hash := sha256.New()
		for range 100 {
			values := make([]float64, length)
			for i := range values {
				values[i] = math.Ldexp(float64(int64(source.Uint64())), -60-i)
			}
			kit.Run(t, d, func(s *ops.Scope) {
				gradient := ops.Const(s, values)
				optimizer.Update(s, []ops.Handle{ops.Cast(s, gradient, tensor.Float32), gradient}, ops.Const(s, 0.01))
			})
			for _, p := range parameters {
				hash.Write(kit.Must(ops.Eval(t.Context(), d, p.Read)).Bytes())
			}
		}
		if got := fmt.Sprintf("%.8x", hash.Sum(nil)); got != c.hash {
			t.Errorf("%s hashes to %s", name, got)
		}
	}
}

func TestSchedulesHaveTheSameBitsEverywhere(t *testing.T) {
	for name, c := range map[string]struct {
		schedule train.Schedule
		hash     string
	}{
		"Cosine": {train.Cosine(0.003, 4999), "90acb5733415ea89"},
		"Linear": {train.Linear(0.003, 4999), "fbb0b87211f94a8a"},
		"WarmUp": {train.WarmUp(77, train.Cosine(0.1, 3000)), "7d1a54ba2be63a10"},
	} {
		var text []byte
		for step := range 5010 {
			text = fmt.Appendf(text, "%b ", c.schedule(step))
		}
		if got := fmt.Sprintf("%.8x", sha256.Sum256(text)); got != c.hash {
			t.Errorf("%s hashes to %s", name, got)
		}
	}
}
