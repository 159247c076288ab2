package testutil_test

import (
	"math"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestTensorOptions(t *testing.T) {
	for i, c := range []struct {
		a, b         any
		exact, close bool
	}{
		{[]float64{math.NaN(), 0}, []float64{-math.NaN(), math.Copysign(0, -1)}, true, true},
		{float32(1), float32(1.0001), false, true},
		{1.0, 1.1, false, false},
		{1.0, float32(1), false, false},
		{1.0, []float64{1}, false, false},
		{math.MaxInt64, math.MaxInt64 - 1, false, false},
		{uint64(math.MaxUint64), uint64(math.MaxUint64 - 1), false, false},
		{true, false, false, false},
	} {
		a, b := kit.Must(tensor.From(c.a)), kit.Must(tensor.From(c.b))
		if exact, near := cmp.Equal(a, b, testutil.Tensors()), cmp.Equal(a, b, testutil.TensorsWithin(1e-3, 0)); exact != c.exact || near != c.close {
			t.Errorf("case %d: exact %v, close %v", i, exact, near)
		}
	}
}

func TestCheckGradientCatchesWrongGradients(t *testing.T) {
	for name, f := range map[string]func(*ops.Scope, ops.Handle) ops.Handle{
		"missing": ops.StopGradient,
		"slightly off": func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Add(s, x, ops.Scale(s, ops.StopGradient(s, x), 1e-4))
		},
		"misplaced": func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Add(s, x, ops.StopGradient(s, ops.Sub(s, ops.Transpose(s, x), x)))
		},
	} {
		err := testutil.CheckGradient(t.Context(), kit.CPU(t, 0), func(s *ops.Scope, in []ops.Handle) ops.Handle { return f(s, in[0]) }, [][]float64{{1, 2}, {3, 4}})
		if err == nil || !strings.Contains(err.Error(), "finite differences give") {
			t.Errorf("%s: got %v", name, err)
		}
	}
	kit.Error(t, testutil.CheckGradient(t.Context(), kit.CPU(t, 0), func(_ *ops.Scope, in []ops.Handle) ops.Handle { return in[0] }, kit.M), tensor.InvalidArgument, "float64")
}
