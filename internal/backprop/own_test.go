package backprop_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// ownGradient returns what Own gives for one part and one source.
func ownGradient(s scope, source handle, target func(scope) handle) handle {
	partial, _ := backprop.AddPart(s, nil, backprop.Mode{Own: true}, target, source)
	_, gradients := partial.Own(s)
	return gradients[0]
}

func TestOwnGradientsAddUpToTheTotalThroughEveryRule(t *testing.T) {
	rng, d := rand.New(rand.NewPCG(1, 1)), kit.Parallel(t, 2)
	x, w := random(rng, 3, 2, 3), random(rng, 2, 3)
	for name, check := range gradientChecks(t) {
		t.Run(name, func(t *testing.T) {
			gradientsOf := func(sharded, own bool) (values []*tensor.Tensor, err error) {
				err = kit.Try(t, d, func(s scope) {
					in := []handle{ops.Const(s, x), ops.Const(s, w)}
					if sharded {
						in[0] = parallel.Shard(s, x)
					}
					target := func(s scope) handle {
						y := ops.Sum(s, ops.Tanh(s, check.Of(s, in[0], in[1])))
						return ops.Mul(s, y, parallel.Pack(s, 1.0, -3.0))
					}
					var gradients []handle
					if own {
						partial, _ := backprop.AddPart(s, nil, backprop.Mode{Own: true}, target, in...)
						_, gradients = partial.Own(s)
					} else {
						partial, _ := backprop.AddPart(s, nil, backprop.Mode{}, target, in...)
						_, gradients = partial.Total(s)
					}
					for i, g := range gradients {
						switch {
						case g.IsZero() || s.Err() != nil:
							continue
						case in[i].Type().Kind == customdevice.PerDevice:
							g = parallel.AllGather(s, g)
						case g.Type().Kind == customdevice.PerDevice:
							g = parallel.AllReduce(s, g, collective.Sum)
						}
						value, _ := g.Read(s.Context()) // its error is the step's
						values = append(values, value)
					}
				})
				return values, err
			}
			for _, sharded := range []bool{true, false} {
				want, err := gradientsOf(sharded, false)
				if err != nil && !sharded { // a collective takes no mirrored x
					continue
				}
				got, err := gradientsOf(sharded, true)
				kit.OK(t, err)
				kit.Equal(t, got, want, testutil.TensorsWithin(1e-6, 1e-9))
			}
		})
	}
}

func TestOwnGradientsStayApartThroughOpsOnASource(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 3), func(s scope) {
		w, x := ops.Const(s, 3.0), parallel.Shard(s, []float64{1, 2})
		data := func(s scope, square handle) handle { return parallel.Sum(s, ops.Mul(s, x, square)) }
		kit.Parts(t, s, ownGradient(s, w, func(s scope) handle { return data(s, ops.Mul(s, w, w)) }), 6.0, 12.0, 0.0)

		// A term that is the same on all counts once, whether it joins at the source or on the way.
		kit.Parts(t, s, ownGradient(s, w, func(s scope) handle { return ops.Add(s, data(s, ops.Mul(s, w, w)), w) }), 7.0, 12.0, 0.0)
		kit.Parts(t, s, ownGradient(s, w, func(s scope) handle {
			square := ops.Mul(s, w, w)
			return ops.Add(s, data(s, square), square)
		}), 12.0, 12.0, 0.0)
		kit.Is(t, ownGradient(s, w, func(s scope) handle { return ops.Mul(s, w, w) }), 6.0)
	})
}

func init() {
	clipped := *kit.Must(customdevice.LookupOp("Neg"))
	clipped.Name = "NegWithClippedGradient"
	rule := func(s scope, call *autodiff.Call) []handle {
		return []handle{ops.Neg(s, ops.Clip(s, call.Gradients[0], -1, 1))}
	}
	if err := errors.Join(customdevice.Register(clipped), autodiff.Register(clipped.Name, rule)); err != nil {
		panic(err)
	}
}

func TestARegisteredRuleSeesTheSumSinceItMayNotBeLinear(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s scope) {
		w, x := ops.Const(s, 3.0), parallel.Shard(s, []float64{2, 2})
		kit.Is(t, ownGradient(s, w, func(s scope) handle {
			return parallel.Sum(s, ops.Mul(s, x, ops.Apply(s, "NegWithClippedGradient", nil, w)))
		}), -1.0)
	})
}
