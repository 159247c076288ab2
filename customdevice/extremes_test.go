package customdevice_test

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// longSum is so many terms that one chain of float32 additions would be off by a hundred times the tolerance.
const (
	longSum        = 1<<17 + 3
	sweepTolerance = 3e-5
)

// A regime is one end of the range. It gives element i of an op's nth operand, from u, which is random from 1 to 2.
type regime struct {
	name   string
	length int
	value  func(nth, i int, u float64) float64
}

func spiking(spikes ...float64) func(nth, i int, u float64) float64 {
	return func(nth, i int, u float64) float64 {
		if i%29 == 0 || i%29 == nth+2 {
			return spikes[(i+nth)%len(spikes)]
		}
		return u
	}
}

var regimes = []regime{
	{"long", longSum, func(int, int, float64) float64 { return 0.1 }},
	{"constant", 37, func(int, int, float64) float64 { return 11000.1 }},
	{"largest", 37, func(_, _ int, u float64) float64 { return u * 1.7e38 }},
	{"huge", 37, func(_, _ int, u float64) float64 { return u * 1e18 }},
	{"tiny", 37, func(_, _ int, u float64) float64 { return u * 1e-19 }},
	{"denormal", 37, func(_, _ int, u float64) float64 { return u * 1e-41 }},
	{"huge and tiny", 37, func(nth, _ int, u float64) float64 { return u * []float64{1e37, 1e-37}[nth%2] }},
	{"near the end of exp", 37, func(_, _ int, u float64) float64 { return u * 55 }},
	{"+∞", 37, spiking(math.Inf(1))},
	{"-∞", 37, spiking(math.Inf(-1))},
	{"all -∞", 37, func(int, int, float64) float64 { return math.Inf(-1) }},
	{"both infinities", 37, spiking(math.Inf(1), math.Inf(-1))},
	{"NaN", 37, spiking(math.NaN())},
}

// decomposing declines every op that has a decomposition.
func decomposing(d customdevice.Device) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) (buffers, error) {
		if def, err := customdevice.LookupOp(call.Name()); err == nil && def.Decompose != nil && !def.View {
			return nil, customdevice.ErrDeclined
		}
		return next(ctx, call)
	})
}

func TestEveryOpAgreesWithFloat64AtTheEndsOfTheRange(t *testing.T) {
	t.Parallel()
	for _, def := range builtInOps {
		op, err := optest.Lookup(def.Name)
		if err != nil {
			t.Error(err)
			continue
		}
		for _, r := range regimes {
			cases := op.Extremes(r.length)
			if len(cases) == 0 {
				continue
			}
			t.Run(r.name+"/"+op.Name, func(t *testing.T) {
				t.Parallel()
				for i, c := range cases {
					if r.name == "largest" && c.Attrs["reduction"] == "mean" {
						continue // which is defined as the sum over the group's size
					}
					operands := r.operands(rand.New(rand.NewPCG(1, uint64(i))), c)
					switch {
					case slices.ContainsFunc(c.Operands, func(o optest.Operand) bool { return o.Sharded }):
						checkExtremes(t, op, c, operands, kit.Parallel(t, 2))
					case def.Decompose != nil:
						checkExtremes(t, op, c, operands, kit.CPU(t, 0), decomposing(kit.CPU(t, 0)))
					default:
						checkExtremes(t, op, c, operands, kit.CPU(t, 0))
					}
				}
			})
		}
	}
}

// operands are float32 values of the regime, but for those that the case draws itself.
func (r regime) operands(rng *rand.Rand, c optest.Case) (operands []optest.Array) {
	for nth, o := range c.Operands {
		a := optest.Array{DType: cmp.Or(o.DType, tensor.Float32), Shape: o.Shape, Elements: make([]uint64, o.Shape.Len())}
		for i := range a.Elements {
			value := r.value(nth, i, 1+rng.Float64())
			switch {
			case o.Values != nil:
				a.Elements[i] = o.Values(rng, a.DType)
			case o.Signed && rng.IntN(2) == 0:
				a.Elements[i] = optest.FromFloat(a.DType, -value)
			default:
				a.Elements[i] = optest.FromFloat(a.DType, value)
			}
		}
		operands = append(operands, a)
	}
	return operands
}

// checkExtremes compares the op with the reference, which computes in float64, and the traced op with the eager one.
func checkExtremes(t *testing.T, op *optest.Op, c optest.Case, operands []optest.Array, devices ...customdevice.Device) {
	byReplica := make([][]optest.Array, customdevice.Replicas(devices[0]))
	for replica := range byReplica {
		for i, operand := range operands {
			if c.Operands[i].Sharded {
				operand = optest.Shard(operand, len(byReplica))[replica]
			}
			byReplica[replica] = append(byReplica[replica], operand)
		}
	}
	want := op.Apply(c.Attrs, byReplica)
	apply := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return ops.ApplyN(s, len(want[0]), op.Name, c.Attrs, in...)
	}
	for _, d := range devices {
		kit.Run(t, d, func(s *ops.Scope) {
			var in []ops.Handle
			for i, operand := range operands {
				if c.Operands[i].Sharded {
					in = append(in, parallel.Shard(s, operand.Tensor()))
				} else {
					in = append(in, ops.Const(s, operand.Tensor()))
				}
			}
			traced := function.New(op.Name, apply).Call(s, in...)
			kit.OK(t, s.Err())
			for i, result := range apply(s, in) {
				twins := parallel.UnpackReplicas(s, traced[i])
				for replica, part := range parallel.UnpackReplicas(s, result) {
					got, twin := kit.Must(part.Read(t.Context())), kit.Must(twins[replica].Read(t.Context()))
					if diff := beyondTolerance(op, optest.From(got), want[replica][i]); diff != "" {
						t.Errorf("result %d of %+v: %s", i, c, diff)
					}
					if !got.Equal(twin) {
						kit.Equal(t, twin, got, testutil.Tensors()) // to which all NaNs are alike
					}
				}
			}
		})
	}
}

func beyondTolerance(op *optest.Op, got, want optest.Array) string {
	if got.DType != want.DType || !got.Shape.Equal(want.Shape) {
		return fmt.Sprintf("it is %v%v, not %v%v", got.DType, got.Shape, want.DType, want.Shape)
	}
	floor := max(op.ExtremesFloor, 1e-43) // the rounding of some denormal terms
	for i := range want.Elements {
		x, y := got.Float(i), want.Float(i)
		near := want.DType.IsFloat() && !math.IsInf(y, 0) && math.Abs(x-y) <= sweepTolerance*math.Abs(y)+floor
		if x != y && !near && (!math.IsNaN(x) || !math.IsNaN(y)) {
			return fmt.Sprintf("element %d is %v, not %v", i, got.Value(i), want.Value(i))
		}
	}
	return ""
}

func TestAnEmptyValueCostsNothingHoweverLongItsOtherAxes(t *testing.T) {
	t.Parallel()
	const long = 1 << 40
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		x, images := ops.Fill(s, tensor.Float32, 1, long, 2, 0), ops.Fill(s, tensor.Float32, 1, long, 2, 2, 0)
		pick, square := ops.Iota(s, 2), ops.Fill(s, tensor.Float32, 1, 0, 0)
		for _, result := range []ops.Handle{
			ops.Add(s, x, x), ops.Sum(s, x, 1), ops.Max(s, x, 1), ops.Mean(s, x, 1), ops.ArgMax(s, x, 1), ops.Softmax(s, x),
			ops.Gather(s, x, 1, pick), ops.ScatterAdd(s, x, 1, pick, x), ops.MatMul(s, x, square), ops.Transpose(s, x, 1, 0, 2),
			ops.Slice(s, x, 1, 0, 1), ops.Pad(s, x, 1, 1, 1), ops.Concat(s, 1, x, x), ops.BroadcastTo(s, x, 2, long, 2, 0),
			ops.MaxPool2D(s, images, 2, 2, ops.WithPadding(1)), ops.AveragePool2D(s, images, 2, 2),
			ops.Conv2D(s, images, ops.Fill(s, tensor.Float32, 1, 0, 0, 1, 1)),
		} {
			kit.OK(t, result.Err())
			kit.Equal(t, kit.Must(result.Read(t.Context())).Len(), 0)
		}
	})
}

// The reference would take minutes over so many windows.
func TestAPixelInThousandsOfWindowsGetsItsWholeGradient(t *testing.T) {
	t.Parallel()
	const n = 1 << 13
	pooling := customdevice.Attrs{"size": []int{1, n}, "stride": []int{1, 1}, "padding": []int{0, 0}}
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		gradient, like := ops.Fill(s, tensor.Float32, 0.1, 1, 1, n, 1), ops.Fill(s, tensor.Float32, 0, 0, 1, 2*n-1, 1)
		middle := func(x ops.Handle) ops.Handle { return ops.Reshape(s, ops.Slice(s, x, 2, n-1, n)) }
		chosen := ops.Cast(s, ops.Sub(s, ops.Fill(s, tensor.Int64, n-1), ops.Reshape(s, ops.Iota(s, n), 1, 1, n, 1)), tensor.Int32)
		kit.Is(t, middle(ops.Apply(s, "MaxPool2DGradient", pooling, gradient, chosen, like)), float32(0.1*n))
		kit.Is(t, middle(ops.Apply(s, "AveragePool2DGradient", pooling, gradient, like)), float32(0.1))
	})
}
