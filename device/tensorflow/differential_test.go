package tensorflow_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/tensorflow"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type (
	attrs  = customdevice.Attrs
	handle = ops.Handle
)

// A draw makes random shapes and values on the host.
type draw struct {
	*rand.Rand
	s     *ops.Scope
	dtype tensor.DType
}

func (d draw) shape(least int) []int {
	shape := make([]int, least+d.IntN(3))
	for i := range shape {
		shape[i] = 1 + d.IntN(7)
	}
	return shape
}

// thinned returns a shape that broadcasts to the given one.
func (d draw) thinned(shape []int) []int {
	shape = slices.Clone(shape[d.IntN(len(shape)+1):])
	for i := range shape {
		shape[i] = []int{shape[i], 1}[d.IntN(2)]
	}
	return shape
}

func (d draw) filled(dtype tensor.DType, shape []int, value func() float64) handle {
	array := optest.Build(dtype, shape, func([]int) uint64 { return optest.FromFloat(dtype, value()) })
	return ops.Const(d.s, array.Tensor())
}

func (d draw) values(shape ...int) handle { return d.filled(d.dtype, shape, d.NormFloat64) }
func (d draw) below(limit int, shape ...int) handle {
	return d.filled(tensor.Int32, shape, func() float64 { return float64(d.IntN(limit)) })
}
func (d draw) flags(shape ...int) handle { return ops.Cast(d.s, d.below(2, shape...), tensor.Bool) }

func (d draw) apply(name string, a attrs, operands ...handle) handle {
	return ops.Apply(d.s, name, a, operands...)
}

func (d draw) elementwise() {
	shape := d.shape(0)
	x, y := d.values(shape...), d.values(d.thinned(shape)...)
	for _, name := range strings.Fields("Neg Abs Exp Log Sqrt Tanh Erf Sigmoid Softplus FlushDenormals Relu AllFinite") {
		d.apply(name, nil, x)
	}
	for _, name := range strings.Fields("Add Sub Mul Div Maximum Minimum ReluGradient Equal NotEqual Less LessEqual SumLike") {
		d.apply(name, nil, x, y)
	}
	for _, name := range []string{"AssignAddVariable", "AssignSubVariable"} {
		d.apply(name, attrs{"name": "v"}, x, d.values(shape...))
	}
	flags := d.flags(shape...)
	ops.Where(d.s, ops.Or(d.s, ops.And(d.s, flags, d.flags()), ops.Not(d.s, d.flags(shape...))), ops.MulAdd(d.s, x, y, d.values()), y)
	ops.Assert(d.s, ops.Or(d.s, flags, ops.Not(d.s, flags)), "a or not a")
	ops.BroadcastLike(d.s, y, ops.FillLike(d.s, ops.BroadcastTo(d.s, y, shape...), d.Float64()))
	ops.Cast(d.s, ops.Iota(d.s, d.IntN(9)), d.dtype)
	ops.Fill(d.s, d.dtype, d.Float64(), shape...)
	d.apply("Const", attrs{"value": tensor.Scalar(d.Int64())})
	parallel.DeviceIndex(d.s)
	ops.ApplyN(d.s, 0, "DestroyVariable", attrs{"name": "v"}, x)
}

func (d draw) alongAnAxis() {
	shape := d.shape(1)
	x, axis := d.values(shape...), d.IntN(len(shape))
	for _, name := range strings.Fields("Sum Max Min Count") {
		d.apply(name, attrs{"axes": d.Perm(len(shape))[:d.IntN(len(shape)+1)]}, x)
	}
	ops.ArgMax(d.s, ops.ReLU(d.s, x), axis-len(shape)) // with ties
	ops.Transpose(d.s, x, d.Perm(len(shape))...)
	start := d.IntN(shape[axis])
	part := ops.Slice(d.s, x, axis, start, ops.End)
	d.apply("PadLike", attrs{"axis": axis, "start": start, "stop": ops.End}, part, x)
	padded := ops.Pad(d.s, part, axis, d.IntN(3), d.IntN(3))
	ops.ApplyN(d.s, 2, "SplitLike", attrs{"axis": axis}, ops.Concat(d.s, axis, x, padded), padded, x)
	indices := d.below(shape[axis], d.shape(0)...)
	ops.ScatterAdd(d.s, x, axis, indices, ops.Gather(d.s, x, axis, indices))

	rows := shape[:len(shape)-1]
	labels := d.below(shape[len(rows)], rows...)
	d.apply("CrossEntropyGradient", nil, ops.CrossEntropy(d.s, ops.LogSoftmax(d.s, x), labels), ops.Softmax(d.s, x), labels)
}

func (d draw) product() {
	batch, m, k, n := d.shape(0), 1+d.IntN(40), 1+d.IntN(40), 1+d.IntN(40)
	a, b, swapA, swapB := []int{m, k}, []int{k, n}, d.IntN(2) == 0, d.IntN(2) == 0
	if swapA {
		slices.Reverse(a)
	}
	if swapB {
		slices.Reverse(b)
	}
	d.apply("MatMul", attrs{"transpose_a": swapA, "transpose_b": swapB}, d.values(append(d.thinned(batch), a...)...), d.values(append(batch, b...)...))
}

func (d draw) windows() {
	size, stride := []int{1 + d.IntN(4), 1 + d.IntN(4)}, []int{1 + d.IntN(3), 1 + d.IntN(3)}
	padding := []int{d.IntN(size[0]/2 + 1), d.IntN(size[1]/2 + 1)}
	x := d.values(1+d.IntN(3), size[0]+d.IntN(7), size[1]+d.IntN(7), 1+d.IntN(5))
	sliding, pooling := attrs{"stride": stride, "padding": padding}, attrs{"size": size, "stride": stride, "padding": padding}
	filters := d.values(1+d.IntN(5), x.Dim(3), size[0], size[1])
	gradient := d.values(d.apply("Conv2D", sliding, x, filters).Type().Shape()...)
	d.apply("Conv2DInputGradient", sliding, gradient, filters, x)
	d.apply("Conv2DFilterGradient", sliding, gradient, x, filters)
	gradient = d.values(d.apply("AveragePool2D", pooling, x).Type().Shape()...)
	d.apply("AveragePool2DGradient", pooling, gradient, x)
	if size[0]*size[1] <= 9*stride[0]*stride[1] { // or it is declined
		d.apply("MaxPool2DGradient", pooling, gradient, ops.ApplyN(d.s, 2, "MaxPool2D", pooling, ops.ReLU(d.s, x))[1], x)
	}
}

func TestEveryMappedOpAgreesWithOurKernels(t *testing.T) {
	counted, ran := kit.Must(customdevice.NewFallback(open(t, 1)[0])), map[string]bool{}
	noted := logging.New(counted, logging.WithFilter(func(e logging.Entry) bool { ran[e.Name] = true; return false }))
	for dtype, tolerance := range map[tensor.DType]float64{tensor.Float32: 1e-4, tensor.Float64: 1e-12} {
		compared := testutil.Compare(noted, cpu.New(0), tolerance)
		for seed := range kit.Size[uint64](60, 10) {
			err := kit.Try(t, compared, func(s *ops.Scope) {
				d := draw{rand.New(rand.NewPCG(seed, 0)), s, dtype}
				d.elementwise()
				d.alongAnAxis()
				d.product()
				d.windows()
			})
			if err != nil {
				t.Fatalf("%v with seed %d: %v", dtype, seed, err)
			}
		}
	}
	kit.Equal(t, counted.Counts(), customdevice.FallbackCounts{})
	kit.Equal(t, slices.DeleteFunc(tensorflow.Mapped(), func(name string) bool { return ran[name] }), []string{})
}
