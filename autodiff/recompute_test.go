package autodiff_test

import (
	"context"
	"errors"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// cubed returns x³, and shows the square that it is made from.
func cubed(s scope, x handle) (cube, square handle) {
	return autodiff.Recompute(s, func(s scope) []handle {
		square = ops.Mul(s, x, x)
		return []handle{ops.Mul(s, square, x)}
	})[0], square
}

func TestRecomputedValuesHaveGradientsOfAnyOrder(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s scope) {
		tape, x := autodiff.Record(s), ops.Const(s, 2.0)
		y, square := cubed(s, x)
		kit.Is(t, tape.Gradient(y, square), 2.0)
		for _, want := range []float64{12, 12, 6} {
			y = tape.Gradient(y, x)
			kit.Is(t, y, want)
		}
	})
}

func TestAHandleFromWithinRecomputeCanStillBeUsed(t *testing.T) {
	d := kit.CPU(t, 0)
	var kept handle
	kit.Run(t, d, func(s scope) {
		x := ops.Const(s, 3.0)
		returned := s.Tidy(func(s scope) []handle {
			autodiff.Record(s)
			square := func() handle {
				_, square := cubed(s, ops.Neg(s, x))
				return square
			}
			kit.Is(t, square(), 9.0)
			kit.Equal(t, square().String(), ops.Const(s, 9.0).String())
			kit.Is(t, ops.Copy(s.On(kit.CPU(t, 1)), square()), 9.0)
			kept = s.Keep(square())
			return []handle{square()}
		})
		kit.Is(t, returned[0], 9.0)
	})
	kit.Is(t, kept, 9.0)
	kept.Release()
}

func TestRecomputeKeepsWhatFollowsFromAValueThatItsBodyReleases(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s scope) {
		tape, x := autodiff.Record(s), ops.Const(s, 3.0)
		y := autodiff.Recompute(s, func(s scope) []handle {
			one := ops.Const(s, 1.0)
			two := ops.Add(s, one, one)
			one.Release()
			return []handle{ops.Mul(s, two, x)}
		})[0]
		kit.Is(t, tape.Gradient(y, x), 2.0)
	})
}

func TestRecomputeReportsWhatKeepsItFromRunningAnOpAgain(t *testing.T) {
	pass := func(between func(input handle)) func(scope) {
		return func(s scope) {
			tape, x, input := autodiff.Record(s), ops.Const(s, 3.0), ops.Const(s, 1.0)
			y := autodiff.Recompute(s, func(s scope) []handle { return []handle{ops.Mul(s, ops.Exp(s, input), x)} })[0]
			between(input)
			tape.Gradient(y, x)
		}
	}
	kit.Refused(t, kit.CPU(t, 0), pass(handle.Release), "Exp", "recomputed", "released")

	var fault error
	broken := errors.New("the second time")
	d := kit.Before(kit.CPU(t, 0), "Exp", func(context.Context) error { return fault })
	kit.Error(t, kit.Try(t, d, pass(func(handle) { fault = broken })), broken, "Exp")
	kit.Error(t, kit.Try(t, d, func(s scope) { autodiff.Recompute(s, nil) }), tensor.InvalidArgument, "needs a function")
}
