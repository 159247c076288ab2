package dlpack

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestUpdatesInPlaceLeaveMemoryThatAnotherRuntimeShares(t *testing.T) {
	needCallbacks(t)
	const length = 32 << 10
	all := func(value float32) *tensor.Tensor {
		return kit.Must(tensor.From(slices.Repeat([]float32{value}, length)))
	}
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2)} {
		v := kit.Variable(t, d, "v", all(0))
		double := function.New("double", func(s *ops.Scope, _ []ops.Handle) []ops.Handle { v.AssignAdd(s, v.Read(s)); return nil })
		doubleTwice := func(want float32) {
			for range 2 {
				kit.Run(t, d, func(s *ops.Scope) { double.Call(s) })
			}
			kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, v.Read)), all(want))
		}

		foreign := all(1)
		kit.Run(t, d, func(s *ops.Scope) { v.Assign(s, ImportHandle(s, kit.Must(Export[Versioned](foreign)))) })
		doubleTwice(4)
		kit.Equal(t, foreign, all(1))

		var kept ops.Handle
		kit.Run(t, d, func(s *ops.Scope) {
			kept = v.Read(s)
			if customdevice.Replicas(d) > 1 {
				kept = parallel.Unpack(s, kept)[1]
			}
			kept = s.Keep(kept)
		})
		exported := kit.Must(ExportHandle[Versioned](t.Context(), kept))
		kept.Release()
		kit.Equal(t, exported.flags, readOnly) // and so it is no copy
		doubleTwice(16)
		got, release, err := Import(exported)
		kit.OK(t, err)
		kit.Equal(t, got, all(4))
		release()
	}
}
