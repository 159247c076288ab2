package autodiff_test

import (
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestAccumulatingTakesTheSameWorkForEachPart(t *testing.T) {
	w := kit.Variable(t, kit.CPU(t, 0), "w", float32(2))
	allocated := func(parts int) uint64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		kit.Run(t, w.Device(), func(s scope) {
			_, gradients := autodiff.Accumulate(s, parts, func(s scope, _ int) handle { return ops.Neg(s, w.Read(s)) }, w)
			kit.Is(t, gradients[0], float32(-parts))
		})
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(400), allocated(4000); many > 11*few {
		t.Errorf("ten times the parts allocate %d bytes for %d", many, few)
	}
}

func TestALongAccumulationKeepsItsPrecision(t *testing.T) {
	kit.SkipIfShort(t)
	const parts = 30_000
	w := kit.Variable(t, kit.CPU(t, 0), "w", float32(1))
	kit.Run(t, w.Device(), func(s scope) {
		tenth := kit.Scalar(s, 0.1)
		_, gradients := autodiff.Accumulate(s, parts, func(s scope, _ int) handle { return ops.Mul(s, w.Read(s), tenth) }, w)
		kit.Equal(t, kit.Must(gradients[0].Read(t.Context())), tensor.Scalar[float32](parts/10), testutil.TensorsWithin(1e-4, 0))
	})
}
