package optest_test

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func TestEveryElementwiseKernelKeepsItsBitsInAChain(t *testing.T) {
	for _, op := range optest.All() {
		if catalog.Of(op.Name).Loop == nil {
			if op.Elementwise && kit.Must(customdevice.LookupOp(op.Name)).Kernel != nil {
				t.Errorf("the kernel of %s cannot join a chain; give its record a Loop from internal/kernel/ops.go", op.Name)
			}
			continue
		}
		t.Run(op.Name, func(t *testing.T) {
			t.Parallel()
			d, random := kit.CPU(t, 0), rand.New(rand.NewPCG(1, 2))
			for _, c := range op.Cases(1) {
				for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
					if op.Takes(c.Attrs, dtype) {
						kit.Run(t, d, func(s *ops.Scope) { compareChained(t, s, op, c, drawOperands(s, c, dtype, random)) })
					}
				}
			}
		})
	}
}

func drawOperands(s *ops.Scope, c optest.Case, dtype tensor.DType, random *rand.Rand) (operands []ops.Handle) {
	for _, o := range c.Operands {
		own := cmp.Or(o.DType, dtype)
		operands = append(operands, ops.Const(s, optest.Build(own, o.Shape, func([]int) uint64 { return o.Values(random, own) }).Tensor()))
	}
	return operands
}

// compareChained follows the op with a Where that picks all of its result, so that a trace joins the two.
func compareChained(t *testing.T, s *ops.Scope, op *optest.Op, c optest.Case, operands []ops.Handle) {
	chained := function.New(op.Name, func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		result := ops.Apply(s, op.Name, c.Attrs, in[1:]...)
		return []ops.Handle{ops.Where(s, in[0], result, result)}
	}).Call(s, append([]ops.Handle{ops.Const(s, true)}, operands...)...)
	alone := ops.Apply(s, op.Name, c.Attrs, operands...)
	kit.OK(t, s.Err())
	got, want := optest.From(kit.Must(chained[0].Read(t.Context()))), optest.From(kit.Must(alone.Read(t.Context())))
	kit.Equal(t, got.Shape, want.Shape)
	for i, e := range want.Elements {
		if got.Elements[i] != e && (!math.IsNaN(want.Float(i)) || !math.IsNaN(got.Float(i))) {
			t.Fatalf("element %d on %v operands is %v in a chain, and %v alone", i, operands[0].DType(), got.Value(i), want.Value(i))
		}
	}
}
