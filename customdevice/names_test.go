package customdevice_test

import (
	"context"
	"math"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// copying defines an op that is nothing like the built-in one of its name.
func copying(name string) customdevice.OpDef {
	return customdevice.OpDef{
		Name: name, Operands: 1, Pure: true,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(_ context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			return nil
		},
	}
}

func TestARegisteredOpKeepsANameThatHasSinceBeenBuiltIn(t *testing.T) {
	t.Parallel()
	kit.Alone(t, func() { // since registrations last
		for _, name := range []string{"Sin", "Cos", "Tile", "SumTilesLike"} {
			kit.OK(t, customdevice.Register(copying(name)))
			kit.Error(t, customdevice.Register(copying(name)), tensor.AlreadyExists, name)
		}
		kit.OK(t, autodiff.Register("Sin", func(s *ops.Scope, c *autodiff.Call) []ops.Handle {
			return []ops.Handle{ops.Scale(s, c.Gradients[0], 7)}
		}))
		body := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			tape, x := autodiff.Record(s), in[0]
			own, builtIn := ops.Sum(s, ops.Apply(s, "Sin", nil, x)), ops.Sum(s, ops.Tile(s, ops.Sin(s, x), 3))
			return []ops.Handle{own, builtIn, tape.Gradient(ops.Add(s, own, builtIn), x)}
		}
		for _, d := range []customdevice.Device{kit.Parallel(t, 2), decomposing(kit.CPU(t, 0))} {
			kit.Run(t, d, func(s *ops.Scope) {
				x := ops.Const(s, []float64{0, math.Pi / 2})
				for _, results := range [][]ops.Handle{body(s, []ops.Handle{x}), function.New("both", body).Call(s, x)} {
					kit.Is(t, results[0], math.Pi/2)
					kit.Is(t, results[1], 3.0)
					kit.Is(t, results[2], []float64{10, 7})
				}
			})
		}

		kit.Error(t, kit.Try(t, kit.CPU(t, 0), func(s *ops.Scope) {
			tape, x := autodiff.Record(s), ops.Const(s, 1.0)
			tape.Gradient(ops.Apply(s, "Cos", nil, x), x)
		}), tensor.NotFound, "no gradient rule")
	})
}

func TestANameThatIsReservedOrInUseCannotBeTaken(t *testing.T) {
	t.Parallel()
	kit.Error(t, customdevice.Register(copying("Add")), tensor.AlreadyExists, "already defined")
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) { kit.Is(t, ops.Floor(s, ops.Const(s, 1.5)), 1.0) })
	kit.Error(t, customdevice.Register(copying("Floor")), tensor.AlreadyExists, "a step has used")
	_, err := customdevice.LookupOp("lockstep.Floor")
	kit.Error(t, err, tensor.NotFound)
}
