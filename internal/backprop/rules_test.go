package backprop_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type (
	scope  = *ops.Scope
	handle = ops.Handle
	// A function takes x, a sharded [rows,2,3], and w, a mirrored [2,3].
	function = func(s scope, x, w handle) handle
)

// compositions check the rules that move values between devices, and functions that are made of several ops.
func compositions(other customdevice.Device) map[string]function {
	return map[string]function{
		"Mean":             func(s scope, x, _ handle) handle { return ops.Mean(s, x, 1) },
		"mean, used again": func(s scope, x, w handle) handle { return ops.Mul(s, x, parallel.Mean(s, ops.Mul(s, x, w))) },
		"Copy": func(s scope, x, w handle) handle {
			return ops.Mul(s, x, parallel.Replicate(s, ops.Exp(s.On(other), w)))
		},
		"Unpack and Pack": func(s scope, x, w handle) handle {
			if driver.Widths(s.Device()) == nil {
				return ops.Copy(s, x)
			}
			parts := parallel.Unpack(s, ops.Mul(s, x, w))
			parts[0] = ops.Exp(s.On(other), parallel.Unpack(s, w)[1])
			return parallel.Pack(s, parts...)
		},
	}
}

func random(rng *rand.Rand, shape ...int) *tensor.Tensor {
	values := make([]float64, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = rng.NormFloat64()
	}
	return kit.Must(tensor.New(values, shape...))
}

// gradientChecks returns the compositions and those of each op's entry, by name.
func gradientChecks(t *testing.T) map[string]optest.Gradient {
	checks := map[string]optest.Gradient{}
	for name, f := range compositions(kit.CPU(t, 9)) {
		checks[name] = optest.Gradient{Of: f}
	}
	for _, def := range backprop.BuiltInOps {
		op, err := optest.Lookup(def.Name)
		kit.OK(t, err)
		for _, g := range op.Gradients {
			name := strings.TrimSpace(op.Name + " " + g.Label)
			if _, taken := checks[name]; taken {
				t.Fatalf("two gradient checks are named %q; give one a Label", name)
			}
			checks[name] = g
		}
	}
	return checks
}

// Only the subtests are parallel: the rules are watched for the whole process, and other tests must not count.
func TestEveryRuleAgreesWithFiniteDifferencesToSecondOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	x, w := testutil.Sharded{Data: random(rng, 3, 2, 3)}, random(rng, 2, 3)
	checks, ran, covered := gradientChecks(t), 0, &coverage{wanted: map[string]map[int]bool{}}
	ruled, stop := backprop.WatchRules(covered.note)
	t.Cleanup(func() {
		stop()
		if ran == len(checks) { // and not just those that -run picked
			covered.demand(t, ruled)
		}
	})
	for name, check := range checks {
		first := func(s scope, in []handle) handle { return check.Of(s, in[0], in[1]) }
		second := func(s scope, in []handle) handle {
			tape := autodiff.Record(s)
			target := parallel.Sum(s, parallel.Vary(s, ops.Tanh(s, first(s, in))))
			result := in[0]
			for _, g := range autodiff.Gradients(tape, target, in...) {
				if !g.IsZero() {
					result = ops.Add(s, result, g)
				}
			}
			return result
		}
		t.Run(name, func(t *testing.T) {
			ran++ // before Parallel, while the parent still waits
			t.Parallel()
			ragged, nested := kit.Parallel(t, 2), kit.Over(t, kit.Parallel(t, 2), kit.CPU(t, 2), kit.CPU(t, 3))
			for _, d := range []customdevice.Device{kit.CPU(t, 0), ragged, nested} { // the last has an empty replica
				kit.OK(t, testutil.CheckGradient(t.Context(), d, first, x, w))
			}
			if !check.FirstOrderOnly {
				kit.OK(t, testutil.CheckGradient(t.Context(), ragged, second, x, w))
			}
		})
	}
}

// coverage says, for each op whose rule has run and each operand that can have a gradient, whether that was asked for.
type coverage struct {
	mu     sync.Mutex // guards wanted until the subtests have ended
	wanted map[string]map[int]bool
}

func (c *coverage) note(call *backprop.Call) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.wanted[call.Name] == nil {
		c.wanted[call.Name] = map[int]bool{}
	}
	for i, operand := range call.Operands {
		if operand.DType().IsFloat() && !backprop.IsConstantIn(call.Name, i) {
			c.wanted[call.Name][i] = c.wanted[call.Name][i] || call.Wanted[i]
		}
	}
}

func (c *coverage) demand(t *testing.T, ruled []string) {
	const remedy = "add to the Gradients of its entry in internal/optest"
	for _, def := range backprop.BuiltInOps {
		switch {
		case !slices.Contains(ruled, def.Name):
			if def.Operands != 0 && def.Decompose == nil && !backprop.IsConstantIn(def.Name, 0) && !kit.Must(optest.Lookup(def.Name)).NoGradientRule {
				t.Errorf("%s has no gradient rule; give it one, or set NoGradientRule in its entry in internal/optest", def.Name)
			}
		case c.wanted[def.Name] == nil && !kit.Must(optest.Lookup(def.Name)).GradientsTestedElsewhere:
			t.Errorf("no check uses the rule of %s; %s", def.Name, remedy)
		}
		for operand, wanted := range c.wanted[def.Name] {
			if !wanted && (operand == 0 || def.Operands > 0) {
				t.Errorf("no check needs the gradient of operand %d of %s; %s", operand, def.Name, remedy)
			}
		}
	}
}

func TestTiesShareTheGradient(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s scope) {
		tape, x := autodiff.Record(s), ops.Const(s, []float64{2, 1, 2})
		kit.Is(t, tape.Gradient(ops.Max(s, x), x), []float64{0.5, 0, 0.5})
		kit.Is(t, tape.Gradient(ops.Maximum(s, x, ops.Const(s, 1.0)), x), []float64{1, 0.5, 1})
	})
}
