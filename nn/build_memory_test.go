package nn_test

import (
	"hash/fnv"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func buildOne(t *testing.T, d customdevice.Device, initialize nn.Initializer, shape ...int) (*variable.Variable, error) {
	w, _, err := nn.Build(t.Context(), d, 7, func(b *nn.Builder) *variable.Variable { return b.Parameter("w", initialize, shape...) })
	return w, err
}

func TestBuildingAWeightTakesLittleMoreThanItsSize(t *testing.T) {
	for name, initialize := range map[string]nn.Initializer{"uniform": nn.Uniform(1), "normal": nn.Normal(2), "constant": nn.Constant(1)} {
		t.Run(name, func(t *testing.T) {
			kit.Alone(t, func() {
				d := kit.Failing(cpu.New(0), "none", nil)
				kit.GrowsAtMost(t, 76*kit.MiB, func() { kit.Must(buildOne(t, d, initialize, 4096, 4096)) })
			})
		})
	}
}

func TestAWeightPastTheLimitIsRefusedBeforeItIsMade(t *testing.T) {
	small := func() customdevice.Device { return kit.CPU(t, 1, cpu.WithMemoryLimit(kit.MiB)) }
	for _, d := range []customdevice.Device{small(), kit.Async(t, small()), kit.Over(t, kit.CPU(t, 0), small())} {
		_, err := buildOne(t, d, func(_ *ops.Scope, zeros ops.Handle) ops.Handle {
			t.Error("the initializer ran")
			return zeros
		}, 1024, 1024)
		kit.Error(t, err, tensor.ResourceExhausted, `"w"`, "CPU:1", "WithMemoryLimit")
	}
}

func TestTheFirstValuesDoNotLingerOnceTheyAreReplaced(t *testing.T) {
	kit.Alone(t, func() {
		const limit = 130 * kit.MiB
		kit.GrowsAtMost(t, limit+limit/6, func() {
			d := cpu.New(0, cpu.WithMemoryLimit(limit))
			w := kit.Must(buildOne(t, d, nn.Constant(1), 4096, 4096))
			for range 3 {
				kit.Run(t, d, func(s *ops.Scope) { w.Assign(s, ops.Neg(s, w.Read(s))) })
			}
		})
	})
}

// Build writes over values that are done with, which must not show.
func TestAnInitializerGivesWhatItWouldOnACPUDevice(t *testing.T) {
	outside := kit.Variable(t, kit.CPU(t, 3), "outside", float32(5))
	for name, initialize := range map[string]nn.Initializer{
		"uniform": nn.Uniform(0.5),
		"normal":  nn.Normal(3),
		"zeros":   func(_ *ops.Scope, zeros ops.Handle) ops.Handle { return zeros },
		"reuse": func(s *ops.Scope, zeros ops.Handle) ops.Handle {
			a, b := ops.RandomNormal(s, zeros), ops.RandomUniform(s, zeros)
			return ops.Add(s, ops.Sub(s, ops.Mul(s, ops.Exp(s, a), a), ops.Mul(s, b, b)), zeros)
		},
		"views": func(s *ops.Scope, zeros ops.Handle) ops.Handle {
			a := ops.RandomNormal(s, zeros)
			flat := ops.Reshape(s, a, -1)
			return ops.Add(s, ops.Exp(s, a), ops.Reshape(s, ops.Neg(s, flat), 70, 70))
		},
		"broadcast": func(s *ops.Scope, zeros ops.Handle) ops.Handle {
			a := ops.RandomUniform(s, zeros)
			return ops.Div(s, ops.MatMul(s, a, a), ops.Sum(s, a, 0))
		},
		"read": func(s *ops.Scope, zeros ops.Handle) ops.Handle {
			a := ops.RandomNormal(s, zeros)
			read := kit.Must(a.Read(s.Context()))
			return ops.Add(s, ops.Neg(s, ops.Exp(s, a)), ops.Const(s, read))
		},
		"another device": func(s *ops.Scope, zeros ops.Handle) ops.Handle { return ops.Add(s, zeros, outside.Read(s)) },
	} {
		hash := fnv.New64a()
		hash.Write([]byte("w"))
		want := kit.Must(ops.Eval(t.Context(), kit.CPU(t, 0), func(s *ops.Scope) ops.Handle {
			return initialize(s, ops.Fill(s, tensor.Float32, 0, 70, 70))
		}, ops.WithSeed(7, hash.Sum64())))
		w := kit.Must(buildOne(t, cpu.New(0), initialize, 70, 70))
		if !kit.Must(ops.Eval(t.Context(), nil, w.Read)).Equal(want) {
			t.Errorf("%s: the values differ", name)
		}
	}
}
