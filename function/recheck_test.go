package function_test

import (
	"errors"
	"testing"

	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func scaledBy(factor *float64) function.Body {
	return func(s scope, in handles) handles { return handles{ops.Scale(s, in[0], *factor)} }
}

func TestVerifyFailsOnlyIfACallMayHaveBeenStale(t *testing.T) {
	factor := 1.0
	c := newCaller(t, scaledBy(&factor), function.WithRechecks())
	c.cycle(1, 3, 5)
	kit.OK(t, c.f.Verify(t.Context()))
	factor = 2
	kit.OK(t, c.f.Verify(t.Context()))
	c.cycle(2, 3, 1)
	kit.Error(t, c.f.Verify(t.Context()), tensor.FailedPrecondition, "last 1 calls", "recheck_test.go")
	factor = 1
	kit.Error(t, c.f.Verify(t.Context()), tensor.FailedPrecondition, "stale")
}

func TestATraceIsCheckedBeforeItIsEvicted(t *testing.T) {
	factor := 1.0
	c := newCaller(t, scaledBy(&factor), function.WithRechecks(), function.WithCacheSize(1))
	c.cycle(1, 2, 2)
	factor = 2
	c.cycle(1, 2, 1)
	kit.Error(t, c.try(2), tensor.FailedPrecondition, "stale")
}

func TestAChangeIsNotHarmlessWhileAnotherTraceHasRunStale(t *testing.T) {
	factor := 1.0
	c := newCaller(t, scaledBy(&factor), function.WithRechecks())
	c.cycle(1, 3, 1)
	c.cycle(1, 2, 1)
	factor = 2
	c.cycle(1, 2, 1)
	err := c.try(2)
	kit.Error(t, err, tensor.FailedPrecondition, "stale")
	kit.Equal(t, errors.Is(err, function.ErrUntraceable), false)
}

func TestReplacingACaptureIsNoChangeAndHidesNone(t *testing.T) {
	for _, next := range []float64{1, 2} {
		var captured ops.Handle
		factor := 1.0
		c := newCaller(t, func(s scope, in handles) handles {
			return scaledBy(&factor)(s, handles{ops.Add(s, in[0], captured)})
		}, function.WithRechecks())
		replace := func() {
			captured.Release()
			kit.Run(t, c.device, func(s scope) { captured = s.Keep(kit.Scalar(s, 1)) })
		}
		replace()
		c.cycle(1, 2, 2)
		factor = next
		c.cycle(1, 2, 1)
		replace()
		kit.Equal(t, errors.Is(c.try(1), tensor.FailedPrecondition), next != 1)
		captured.Release()
	}
}
