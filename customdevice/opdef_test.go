package customdevice_test

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

var sinCos = customdevice.OpDef{
	Name: "test.SinCos", Doc: "The sine and the cosine of a.", Operands: 1,
	Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) {
		if in[0].DType != tensor.Float64 {
			return nil, errors.New("only float64 will do")
		}
		return []customdevice.Type{in[0], in[0]}, nil
	},
	Kernel: func(_ context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
		sin, cos := kit.Must(tensor.View[float64](out[0])), kit.Must(tensor.View[float64](out[1]))
		for i, x := range kit.Must(tensor.View[float64](in[0])) {
			sin[i] += math.Sin(x) // results start as zeros
			cos[i] += math.Cos(x)
		}
		return nil
	},
}

func init() {
	kit.Must(0, customdevice.Register(sinCos))
	kit.Must(0, autodiff.Register(sinCos.Name, func(s *ops.Scope, c *autodiff.Call) []ops.Handle {
		return []ops.Handle{ops.Sub(s, ops.Mul(s, c.Gradients[0], c.Results[1]), ops.Mul(s, c.Gradients[1], c.Results[0]))}
	}))
	endless := sinCos
	endless.Name, endless.Kernel = "test.Endless", nil
	endless.Shape = func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil }
	endless.Decompose = func(b *customdevice.Builder, op customdevice.Op, in buffers) buffers {
		return buffers{b.Apply(op.Name, nil, b.Apply("Neg", nil, in...))}
	}
	kit.Must(0, customdevice.Register(endless))
}

func TestAUsersOpWithSeveralResultsRunsInParallelAndHasAGradient(t *testing.T) {
	d := kit.Parallel(t, 2)
	kit.Run(t, d, func(s *ops.Scope) {
		results := ops.ApplyN(s, 2, sinCos.Name, nil, parallel.Pack(s, []float64{0, math.Pi / 2}, []float64{math.Pi}))
		kit.Parts(t, s, results[0], []float64{0, 1}, []float64{0})
		kit.Parts(t, s, results[1], []float64{1, 0}, []float64{-1})
	})
	kit.OK(t, testutil.CheckGradient(t.Context(), d, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.ApplyN(s, 2, sinCos.Name, nil, in[0])[1]
	}, testutil.Sharded{Data: []float64{1, 2, 3}}))
	kit.Refused(t, d, func(s *ops.Scope) { ops.ApplyN(s, 2, sinCos.Name, nil, ops.Const(s, 1)) }, "only float64")
}

func TestRegisterRefusesDuplicatesAndGaps(t *testing.T) {
	kit.Error(t, customdevice.Register(sinCos), tensor.AlreadyExists, sinCos.Name)
	kit.Error(t, customdevice.Register(customdevice.OpDef{Name: "test.Shapeless"}), tensor.InvalidArgument, "Shape")
}

func TestADecompositionThatLeadsBackToItselfEnds(t *testing.T) {
	kit.Error(t, kit.Try(t, kit.CPU(t, 0), func(s *ops.Scope) { ops.Apply(s, "test.Endless", nil, ops.Const(s, 1)) }), tensor.Unimplemented)
}

func TestDefinitionsCanBeListedAndSerialized(t *testing.T) {
	var listed []customdevice.OpDef
	kit.OK(t, json.Unmarshal(kit.Must(json.Marshal(customdevice.Ops())), &listed))
	attrs := map[string]map[string]customdevice.AttrKind{}
	for _, def := range listed {
		if attrs[def.Name] = def.Attrs; def.Doc == "" {
			t.Errorf("%s has no description", def.Name)
		}
	}
	kit.Equal(t, attrs["Cast"], map[string]customdevice.AttrKind{"dtype": customdevice.AttrDType})
}
