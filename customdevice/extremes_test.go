package customdevice_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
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

// builtIn is listed before any test registers an op of its own.
var builtIn = customdevice.Ops()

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

// An input is an operand: by default float32 values of the regime, all of one sign so that no sum cancels.
type input struct {
	shape   tensor.Shape
	signed  bool         // with random signs
	dtype   tensor.DType // if not 0, whole numbers below limit
	limit   uint64
	sharded bool
}

func terms(shape ...int) input  { return input{shape: shape} }
func signed(shape ...int) input { return input{shape: shape, signed: true} }
func shards(shape ...int) input { return input{shape: shape, sharded: true} }

func whole(dtype tensor.DType, limit uint64, shape ...int) input {
	return input{shape: shape, dtype: dtype, limit: limit}
}

type application struct {
	attrs  customdevice.Attrs
	inputs []input
}

// A sweep holds the applications of each op.
type sweep map[string][]application

func (s sweep) add(names string, attrs customdevice.Attrs, inputs ...input) {
	for name := range strings.FieldsSeq(names) {
		s[name] = append(s[name], application{attrs, inputs})
	}
}

// withoutFloats are the ops that read no float, and those that only hand buffers or graphs to other devices.
const withoutFloats = `And Or Not Assert Barrier Const Count DestroyVariable DeviceIndex Fill FillLike Iota RandomAt RandomNormal RandomUniform
	Call Pack Shard Transfer Unpack Unwrap`

// newSweep gives every sum n terms in one application or another, on two replicas.
func newSweep(n int) sweep {
	s := sweep{}
	s.elementwise(min(n, 1<<15+5)) // which is more than one call of a loop
	s.moves(min(n, 1031))
	s.sums(n)
	s.windows(n)
	return s
}

func (s sweep) elementwise(n int) {
	type attrs = customdevice.Attrs
	s.add("Neg Abs Exp Log Sqrt Tanh Erf Sigmoid Softplus FlushDenormals Relu AllFinite", nil, signed(n))
	s.add("Add Sub Mul Div Maximum Minimum ReluGradient Equal NotEqual Less LessEqual", nil, signed(n), signed(n))
	s.add("AssignAddVariable AssignSubVariable", attrs{"name": "v"}, signed(n), signed(n))
	s.add("MulAdd", nil, terms(n), terms(n), terms(n))
	s.add("Where", nil, whole(tensor.Bool, 2, n), signed(n), signed(n))
	for _, dtype := range []tensor.DType{tensor.Bool, tensor.Int32, tensor.Uint64, tensor.Float16, tensor.BFloat16, tensor.Float64} {
		s.add("Cast", attrs{"dtype": dtype}, signed(min(n, 1031)))
	}
}

func (s sweep) moves(n int) {
	type attrs = customdevice.Attrs
	s.add("Alias StopGradient Vary", nil, signed(n))
	s.add("CreateVariable ReadVariable AssignVariable", attrs{"name": "v"}, signed(n))
	s.add("Reshape BroadcastTo", attrs{"shape": []int{1, n}}, signed(n))
	s.add("ReshapeLike BroadcastLike", nil, signed(n), signed(1, n))
	s.add("ExpandDims", attrs{"axes": []int{0}}, signed(n))
	s.add("Transpose", attrs{"order": []int{1, 0}}, signed(n, 17))
	s.add("Slice", attrs{"axis": 0, "start": 1, "stop": -1}, signed(n))
	s.add("Pad", attrs{"axis": 0, "before": 1, "after": 2}, signed(n))
	s.add("PadLike", attrs{"axis": 0, "start": 1, "stop": -1}, signed(n), signed(n+2))
	s.add("Concat", attrs{"axis": 0}, signed(n), signed(2))
	s.add("SplitLike", attrs{"axis": 0}, signed(n+2), signed(n), signed(2))
	s.add("Gather", attrs{"axis": 0}, signed(30, 2), whole(tensor.Int32, 30, n))

	for _, reduction := range []string{"sum", "product", "min", "max", "mean"} {
		s.add("AllReduce ReduceScatter", attrs{"reduction": reduction}, shards(4, n))
		s.add("Reduce", attrs{"reduction": reduction, "root": 1}, shards(4, n))
	}
	s.add("AllGather", nil, shards(3, n))
	s.add("Broadcast GatherToRoot", attrs{"root": 1}, shards(2, n))
	s.add("ScatterFromRoot", attrs{"root": 1, "rows": []int{1, 1}}, shards(4, n))
	s.add("AllToAll", attrs{"rows": []int{1, 1, 1, 1}}, shards(4, n))
	s.add("Permute", attrs{"destinations": []int{1, 0}}, shards(3, n))
	s.add("OwnRows", attrs{"offsets": []int{0, n}}, signed(2, n), shards(2, n))
}

func (s sweep) sums(n int) {
	type attrs = customdevice.Attrs
	s.add("Sum", attrs{"axes": []int{0}}, terms(n, 2))
	s.add("Sum", attrs{"axes": []int{1}}, terms(2, n))
	s.add("Sum", attrs{"axes": []int{0, 2}}, terms(n/2, 2, 2))
	s.add("SumLike", nil, terms(n, 2), terms(2))
	s.add("Max Min", attrs{"axes": []int{0}}, signed(n))
	s.add("ArgMax", attrs{"axis": 0}, signed(n))
	s.add("ScatterAdd", attrs{"axis": 0}, terms(2), whole(tensor.Int64, 2, n), terms(n))
	s.add("ScatterAdd", attrs{"axis": 1}, terms(2, 40), whole(tensor.Int32, 1, n/2), terms(2, n/2))

	s.add("MatMul", attrs{"transpose_a": false, "transpose_b": false}, terms(1, n), terms(n, 2))
	s.add("MatMul", attrs{"transpose_a": true, "transpose_b": false}, terms(n, 2), terms(n, 1))
	s.add("MatMul", attrs{"transpose_a": false, "transpose_b": true}, terms(2, 1, n/2), terms(2, 1, n/2))
	s.add("MatMul", attrs{"transpose_a": true, "transpose_b": true}, terms(n, 1), terms(1, n))

	for _, logits := range []input{terms(1, n), signed(31, 3)} {
		rows, labels := logits.shape[0], whole(tensor.Int32, uint64(logits.shape[1]), logits.shape[0])
		s.add("Softmax LogSoftmax", nil, logits)
		s.add("CrossEntropy", nil, logits, labels)
		s.add("CrossEntropyGradient", nil, whole(tensor.Float32, 3, rows), logits, labels)
	}
}

func (s sweep) windows(n int) {
	type attrs = customdevice.Attrs
	side := int(math.Sqrt(float64(n)))
	plain := attrs{"stride": []int{1, 1}, "padding": []int{0, 0}}
	s.add("Conv2D", plain, terms(1, 1, 1, n), terms(1, n, 1, 1))
	s.add("Conv2D", plain, terms(1, side, side, 1), terms(1, 1, side, side))
	s.add("Conv2DInputGradient", plain, terms(1, 1, 1, n), terms(n, 1, 1, 1), terms(0, 1, 1, 1))
	s.add("Conv2DFilterGradient", plain, terms(1, side, side, 1), terms(1, side, side, 1), terms(1, 1, 1, 1))
	s.add("Conv2DFilterGradient", plain, terms(n, 1, 1, 1), terms(n, 1, 1, 1), terms(1, 1, 1, 1))
	s.add("MaxPool2D AveragePool2D", attrs{"size": []int{side, side}, "stride": []int{1, 1}, "padding": []int{0, 0}}, terms(1, side, side, 1))

	// These windows meet padding, and leave gaps between their columns.
	sliding := attrs{"stride": []int{1, 3}, "padding": []int{1, 1}}
	pooling := attrs{"stride": []int{1, 3}, "padding": []int{1, 1}, "size": []int{3, 2}}
	images, like, filters, result := terms(2, 4, 8, 9), terms(0, 4, 8, 9), terms(9, 9, 3, 2), terms(2, 4, 3, 9)
	s.add("Conv2D", sliding, images, filters)
	s.add("Conv2DInputGradient", sliding, result, filters, like)
	s.add("Conv2DFilterGradient", sliding, result, images, filters)
	s.add("MaxPool2D AveragePool2D", pooling, images)
	s.add("MaxPool2DGradient", pooling, result, whole(tensor.Int32, 6, result.shape...), like)
	s.add("AveragePool2DGradient", pooling, result, like)
}

func TestNoOpIsLeftOutOfTheSweep(t *testing.T) {
	swept := newSweep(37)
	for _, def := range builtIn {
		if excused := slices.Contains(strings.Fields(withoutFloats), def.Name); excused == (swept[def.Name] != nil) {
			t.Errorf("%s must be in either the sweep or withoutFloats", def.Name)
		}
	}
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
	one, two, decomposed := kit.CPU(t, 0), kit.Parallel(t, 2), decomposing(kit.CPU(t, 0))
	for _, r := range regimes {
		for name, applications := range newSweep(r.length) {
			t.Run(r.name+"/"+name, func(t *testing.T) {
				for i, a := range applications {
					if r.name == "largest" && a.attrs["reduction"] == "mean" {
						continue // which is defined as the sum over the group's size
					}
					operands := r.operands(rand.New(rand.NewPCG(1, uint64(i))), a.inputs)
					switch {
					case slices.ContainsFunc(a.inputs, func(in input) bool { return in.sharded }):
						a.check(t, name, operands, two)
					case kit.Must(customdevice.LookupOp(name)).Decompose != nil:
						a.check(t, name, operands, one, decomposed)
					default:
						a.check(t, name, operands, one)
					}
				}
			})
		}
	}
}

func (r regime) operands(rng *rand.Rand, inputs []input) (operands []optest.Array) {
	for nth, in := range inputs {
		a := optest.Array{DType: in.dtype, Shape: in.shape, Elements: make([]uint64, in.shape.Len())}
		if in.dtype == 0 {
			a.DType = tensor.Float32
		}
		for i := range a.Elements {
			value := r.value(nth, i, 1+rng.Float64())
			if in.dtype != 0 {
				value = float64(rng.Uint64N(in.limit))
			} else if in.signed && rng.IntN(2) == 0 {
				value = -value
			}
			a.Elements[i] = optest.FromFloat(a.DType, value)
		}
		operands = append(operands, a)
	}
	return operands
}

// check compares the op with the reference, which computes in float64, and the traced op with the eager one.
func (a application) check(t *testing.T, name string, operands []optest.Array, devices ...customdevice.Device) {
	byReplica := make([][]optest.Array, customdevice.Replicas(devices[0]))
	for replica := range byReplica {
		for i, operand := range operands {
			if a.inputs[i].sharded {
				operand = optest.Shard(operand, len(byReplica))[replica]
			}
			byReplica[replica] = append(byReplica[replica], operand)
		}
	}
	want := optest.Apply(name, a.attrs, byReplica)
	apply := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return ops.ApplyN(s, len(want[0]), name, a.attrs, in...)
	}
	for _, d := range devices {
		kit.Run(t, d, func(s *ops.Scope) {
			var in []ops.Handle
			for i, operand := range operands {
				if a.inputs[i].sharded {
					in = append(in, parallel.Shard(s, operand.Tensor()))
				} else {
					in = append(in, ops.Const(s, operand.Tensor()))
				}
			}
			traced := function.New(name, apply).Call(s, in...)
			kit.OK(t, s.Err())
			for i, result := range apply(s, in) {
				twins := parallel.UnpackReplicas(s, traced[i])
				for replica, part := range parallel.UnpackReplicas(s, result) {
					got, twin := kit.Must(part.Read(t.Context())), kit.Must(twins[replica].Read(t.Context()))
					if diff := beyondTolerance(name, optest.From(got), want[replica][i]); diff != "" {
						t.Errorf("result %d of %+v: %s", i, a, diff)
					}
					if !got.Equal(twin) {
						kit.Equal(t, twin, got, testutil.Tensors()) // to which all NaNs are alike
					}
				}
			}
		})
	}
}

func beyondTolerance(name string, got, want optest.Array) string {
	if got.DType != want.DType || !got.Shape.Equal(want.Shape) {
		return fmt.Sprintf("it is %v%v, not %v%v", got.DType, got.Shape, want.DType, want.Shape)
	}
	floor := 1e-43 // the rounding of some denormal terms
	if name == "LogSoftmax" || strings.HasPrefix(name, "CrossEntropy") {
		floor = 3e-7 // that of a probability near 1
	}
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
