package testutil

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type attrs = customdevice.Attrs

func of(shape ...int) operand         { return operand{shape: shape, values: ordinary} }
func extremesOf(shape ...int) operand { return operand{shape: shape, values: extreme} }
func spikesOf(shape ...int) operand   { return operand{shape: shape, values: spiked} }
func conditionOf(shape ...int) operand {
	return operand{shape: shape, values: ordinary, dtype: tensor.Bool}
}

func indicesOf(dtype tensor.DType, limit uint64, shape ...int) operand {
	return operand{shape: shape, dtype: dtype, values: func(random *rand.Rand, _ tensor.DType) uint64 { return random.Uint64N(limit) }}
}

func (o operand) shard() operand {
	o.sharded = true
	return o
}

type caseList []opCase

func (l *caseList) add(name string, attrs attrs, accuracy accuracy, operands ...operand) {
	*l = append(*l, opCase{name, attrs, operands, accuracy})
}

// localCases have lengths that are not multiples of any vector or tile.
func localCases(replicas int) []opCase {
	var l caseList
	l.elementwise(replicas)
	l.sources(replicas)
	l.layouts()
	l.indexing()
	l.reductions()
	l.products()
	l.windows()
	l.losses()
	return l
}

func (l *caseList) elementwise(replicas int) {
	for _, name := range strings.Fields("Neg Abs Exp Log Sqrt Tanh Erf Sigmoid Softplus FlushDenormals Relu Not") {
		for _, x := range []operand{of(), of(2, 0), of(3, 23), extremesOf(131)} {
			l.add(name, nil, rounded, x)
		}
	}
	for _, name := range strings.Fields("Add Sub Mul Div Maximum Minimum ReluGradient And Or Equal NotEqual Less LessEqual") {
		for _, pair := range [][]operand{
			{of(), of()}, {of(0, 3), of(3)}, {of(37), of()}, {of(1), of(37)}, {of(3, 1, 5), of(4, 1)}, {extremesOf(19, 1), extremesOf(41)},
			{extremesOf(131), extremesOf(131)}, {of(replicas+1, 2).shard(), of(2)},
		} {
			l.add(name, nil, rounded, pair...)
		}
	}
	for _, name := range []string{"AssignAddVariable", "AssignSubVariable"} {
		l.add(name, attrs{"name": "v"}, rounded, extremesOf(5, 7), extremesOf(5, 7))
	}
	l.add("MulAdd", nil, summed, of(), of(3, 19), of(19))
	l.add("MulAdd", nil, summed, spikesOf(67), spikesOf(67), spikesOf(67))
	l.add("Where", nil, exact, conditionOf(4, 1), extremesOf(19), extremesOf())
	l.add("Where", nil, exact, conditionOf(0), of(0), of(0))
	for to := tensor.Bool; to <= tensor.Float64; to++ {
		l.add("Cast", attrs{"dtype": to}, exact, extremesOf(67))
		l.add("Cast", attrs{"dtype": to}, exact, of(2, 5))
	}
}

func (l *caseList) sources(replicas int) {
	for _, value := range []float64{0, 7, -0.1, math.Inf(-1), math.NaN()} {
		l.add("Fill", attrs{"dtype": tensor.DType(0), "shape": []int{3, 11}, "value": value}, exact)
	}
	l.add("Fill", attrs{"dtype": tensor.DType(0), "shape": []int{}, "value": 1.0}, exact)
	l.add("FillLike", attrs{"value": 3.0}, exact, of(replicas+1, 3).shard())
	l.add("Iota", attrs{"length": 0}, exact)
	l.add("Iota", attrs{"length": 37}, exact)
	l.add("Const", attrs{"value": ramp(1)}, exact)
	l.add("Assert", attrs{"message": "all is well"}, exact, operand{shape: tensor.Shape{3}, dtype: tensor.Bool, values: func(*rand.Rand, tensor.DType) uint64 { return 1 }})
	l.add("DeviceIndex", nil, exact)
	key := operand{shape: tensor.Shape{3}, dtype: tensor.Uint64, values: extreme}
	for _, offsets := range [][]int{{}, collective.Shift(replicas, 1)} {
		l.add("RandomUniform", attrs{"offsets": offsets}, exact, key, of(3, 7))
		l.add("RandomNormal", attrs{"offsets": offsets}, summed, key, of(3, 7))
	}
	placed := operand{shape: tensor.Shape{3 + replicas}, dtype: tensor.Uint64, values: func(random *rand.Rand, _ tensor.DType) uint64 { return random.Uint64N(1 << 30) }}
	l.add("RandomAt", attrs{"normal": false}, exact, placed, of(3, 7))
	l.add("RandomAt", attrs{"normal": true}, summed, placed, of(3, 7))
}

func (l *caseList) layouts() {
	for _, name := range []string{"Alias", "StopGradient", "Vary"} {
		l.add(name, nil, exact, extremesOf(2, 9))
	}
	for _, name := range []string{"CreateVariable", "ReadVariable", "AssignVariable", "DestroyVariable"} {
		l.add(name, attrs{"name": "v"}, exact, extremesOf(2, 9))
	}
	l.add("Reshape", attrs{"shape": []int{3, -1}}, exact, extremesOf(2, 9))
	l.add("Reshape", attrs{"shape": []int{}}, exact, of(1, 1))
	l.add("Reshape", attrs{"shape": []int{0, 5}}, exact, of(3, 0))
	l.add("ReshapeLike", nil, exact, extremesOf(2, 9), conditionOf(6, 3))
	l.add("ExpandDims", attrs{"axes": []int{-1, 0}}, exact, extremesOf(2, 9))
	l.add("Transpose", attrs{"order": []int{1, 0}}, exact, extremesOf(19, 37))
	l.add("Transpose", attrs{"order": []int{2, 0, 3, 1}}, exact, extremesOf(2, 3, 5, 4))
	l.add("Transpose", attrs{"order": []int{1, 0, 2}}, exact, extremesOf(2, 3, 5))
	l.add("Transpose", attrs{"order": []int{1, 0}}, exact, of(0, 2))
	l.add("Transpose", attrs{"order": []int{}}, exact, of())
	l.add("BroadcastTo", attrs{"shape": []int{2, 3, 5}}, exact, extremesOf(3, 1))
	l.add("BroadcastTo", attrs{"shape": []int{0, 2}}, exact, of(1, 2))
	l.add("BroadcastLike", nil, exact, extremesOf(5), conditionOf(2, 5))
}

func (l *caseList) indexing() {
	for _, axis := range []int{0, -1} {
		l.add("Slice", attrs{"axis": axis, "start": 1, "stop": -1}, exact, extremesOf(4, 2, 5))
		l.add("Slice", attrs{"axis": axis, "start": -2, "stop": ops.End}, exact, extremesOf(4, 5))
		l.add("Slice", attrs{"axis": axis, "start": 2, "stop": 2}, exact, of(4, 5))
		l.add("Pad", attrs{"axis": axis, "before": 2, "after": 1}, exact, extremesOf(4, 5))
		l.add("Pad", attrs{"axis": axis, "before": 0, "after": 2}, exact, of(0, 3))
		l.add("Gather", attrs{"axis": axis}, exact, extremesOf(5, 2, 5), indicesOf(tensor.Int32, 5, 2, 3))
		l.add("Gather", attrs{"axis": axis}, exact, of(5, 5), indicesOf(tensor.Uint8, 5))
		l.add("Gather", attrs{"axis": axis}, exact, of(5, 5), indicesOf(tensor.Int64, 5, 0))
	}
	l.add("PadLike", attrs{"axis": 1, "start": 1, "stop": -2}, exact, extremesOf(3, 2), of(3, 5))
	l.add("Concat", attrs{"axis": 0}, exact, extremesOf(2, 3), of(0, 3), of(1, 3))
	l.add("Concat", attrs{"axis": -2}, exact, extremesOf(2, 1, 3), of(2, 4, 3))
	l.add("SplitLike", attrs{"axis": 1}, exact, extremesOf(2, 5), of(2, 2), of(2, 0), of(2, 3))
	l.add("ScatterAdd", attrs{"axis": 0}, summed, of(3, 9), indicesOf(tensor.Int64, 3, 2, 4), spikesOf(2, 4, 9))
	l.add("ScatterAdd", attrs{"axis": 1}, summed, of(2, 3), indicesOf(tensor.Int32, 3, 0), of(2, 0))
}

func (l *caseList) reductions() {
	for _, name := range []string{"Sum", "Max", "Min", "Count"} {
		for _, axes := range [][]int{{}, {0}, {-1}, {0, 2}} {
			l.add(name, attrs{"axes": axes}, summed, of(3, 5, 7))
			l.add(name, attrs{"axes": axes}, summed, of(0, 2, 3))
		}
		l.add(name, attrs{"axes": []int{}}, summed, of())
		l.add(name, attrs{"axes": []int{0}}, summed, spikesOf(4, 37))
		l.add(name, attrs{"axes": []int{1}}, summed, spikesOf(23, 9))
		l.add(name, attrs{"axes": []int{1}}, summed, of(2, 1031))
	}
	l.add("AllFinite", nil, exact, of(3, 23), of(0), of())
	l.add("AllFinite", nil, exact, of(2), spikesOf(67))
	l.add("SumLike", nil, summed, spikesOf(2, 3, 5), of(3, 1))
	l.add("SumLike", nil, summed, of(0, 5), of(5))
	l.add("SumLike", nil, summed, of(2, 5), of(2, 5))
	for _, x := range []operand{of(7, 37), extremesOf(9, 11), of(1, 1)} {
		l.add("ArgMax", attrs{"axis": 0}, exact, x)
		l.add("ArgMax", attrs{"axis": -1}, exact, x)
	}
	l.add("ArgMax", attrs{"axis": -1}, exact, of(0, 3))
}

func (l *caseList) products() {
	for _, transposed := range [][2]bool{{false, false}, {false, true}, {true, false}, {true, true}} {
		product := func(a, b operand) {
			for i, shape := range []tensor.Shape{a.shape, b.shape} {
				if transposed[i] {
					slices.Reverse(shape[len(shape)-2:])
				}
			}
			l.add("MatMul", attrs{"transpose_a": transposed[0], "transpose_b": transposed[1]}, summed, a, b)
		}
		product(of(1, 1), of(1, 1))
		product(of(0, 3), of(3, 2))
		product(of(2, 0), of(0, 3))
		product(of(13, 5), of(5, 35))
		product(of(2, 263), of(263, 3))
		product(spikesOf(7, 3), spikesOf(3, 9))
		product(of(2, 1, 2, 3), of(3, 3, 4))
		product(of(2, 4, 3), of(3, 2))
	}
}

func (l *caseList) windows() {
	for _, c := range []struct {
		images, result, size, stride, padding []int
	}{
		{[]int{2, 4, 5, 3}, []int{2, 4, 5, 5}, []int{3, 3}, []int{1, 1}, []int{1, 1}},
		{[]int{1, 7, 5, 9}, []int{1, 2, 3, 2}, []int{2, 3}, []int{3, 2}, []int{0, 1}},
		{[]int{1, 4, 6, 8}, []int{1, 2, 3, 1}, []int{2, 2}, []int{2, 2}, []int{0, 0}},
		{[]int{0, 2, 2, 1}, []int{0, 2, 2, 2}, []int{1, 1}, []int{1, 1}, []int{0, 0}},
	} {
		images, like, result := of(c.images...), of(slices.Concat([]int{0}, c.images[1:])...), of(c.result...)
		filters, sliding := of(c.result[3], c.images[3], c.size[0], c.size[1]), attrs{"stride": c.stride, "padding": c.padding}
		l.add("Conv2D", sliding, summed, images, filters)
		l.add("Conv2DInputGradient", sliding, summed, result, filters, like)
		l.add("Conv2DFilterGradient", sliding, summed, result, images, filters)
		pooled, pooling := slices.Concat(c.result[:3], c.images[3:]), attrs{"size": c.size, "stride": c.stride, "padding": c.padding}
		l.add("MaxPool2D", pooling, exact, spikesOf(c.images...))
		l.add("MaxPool2DGradient", pooling, summed, spikesOf(pooled...), indicesOf(tensor.Int32, uint64(c.size[0]*c.size[1]), pooled...), like)
		l.add("AveragePool2D", pooling, summed, spikesOf(c.images...))
		l.add("AveragePool2DGradient", pooling, summed, spikesOf(pooled...), like)
	}
}

func (l *caseList) losses() {
	large := of(3, 5)
	large.values = func(random *rand.Rand, dtype tensor.DType) uint64 {
		return optest.FromFloat(dtype, 1000+4*random.Float64())
	}
	for _, logits := range []operand{of(1), of(0, 4), of(2, 3, 37), spikesOf(31, 4), large} {
		l.add("Softmax", nil, summed, logits)
		l.add("LogSoftmax", nil, summed, logits)
	}
	// At a logit of +∞, a device may give the limit or NaN.
	for _, logits := range []operand{of(1), of(0, 4), of(2, 3, 37), {shape: tensor.Shape{31, 4}, values: masked}, large} {
		rows, classes := logits.shape[:len(logits.shape)-1], uint64(logits.shape[len(logits.shape)-1])
		l.add("CrossEntropy", nil, summed, logits, indicesOf(tensor.Int32, classes, rows...))
		l.add("CrossEntropyGradient", nil, summed, of(rows...), logits, indicesOf(tensor.Uint8, classes, rows...))
	}
}

func collectiveCases(replicas int) []opCase {
	var l caseList
	root, uneven := replicas-1, extremesOf(2*replicas-1, 3).shard()
	for _, reduction := range []string{"sum", "product", "min", "max", "mean"} {
		l.add("AllReduce", attrs{"reduction": reduction}, summed, spikesOf(replicas, 37).shard(), of(0).shard())
	}
	l.add("Reduce", attrs{"reduction": "sum", "root": root}, summed, of(replicas, 5).shard())
	l.add("ReduceScatter", attrs{"reduction": "max"}, summed, of(3*replicas, 2).shard())
	l.add("Broadcast", attrs{"root": root}, exact, extremesOf(replicas, 5).shard())
	l.add("AllGather", nil, exact, uneven)
	l.add("AllGather", nil, exact, of(1, 2).shard())
	l.add("GatherToRoot", attrs{"root": root}, exact, uneven)
	l.add("ScatterFromRoot", attrs{"root": root, "rows": even.Parts(3, replicas)}, exact, extremesOf(3*replicas, 2).shard())
	l.add("AllToAll", attrs{"rows": slices.Repeat(even.Parts(3, replicas), replicas)}, exact, extremesOf(3*replicas, 2).shard())
	l.add("Permute", attrs{"destinations": collective.Shift(replicas, 1)}, exact, uneven)
	l.add("OwnRows", attrs{"offsets": collective.Shift(replicas, 1)}, exact, extremesOf(2*replicas, 3), uneven)
	l.add("Barrier", nil, exact)
	return l
}
