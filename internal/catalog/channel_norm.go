package catalog

import (
	"cmp"
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// channelNormOps are the passes over memory of a batch norm and a group norm: two forward and two back. Between them, small
// ops combine moments and sums over the replicas or the channels of a group.
//
// Moments are float64, so that a float32 mean far from 0 keeps the digits by which the elements differ from it. Their shape is
// [channels] if they are those of the batch, and else [examples, channels].
func channelNormOps() []Op {
	activated := attrKinds{"activation": ir.String}
	return []Op{
		{
			Name: "ChannelMoments", Operands: 1, Attrs: attrKinds{"per_example": ir.Bool}, DTypes: takes(floats),
			Doc: "The float64 mean and standard deviation of each channel of a, along its last axis: over all other axes, or all but the first. " +
				"Both are 0 if there are no elements, and NaN if one is not finite.",
			Shape: func(attrs Attrs, in []Type) ([]Type, error) {
				moment, err := channelMomentShape(in[0], attrs.Bool("per_example"))
				return []Type{moment, moment}, err
			},
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.ChannelMoments(ctx, out[0], out[1], in[0])
			},
			Decompose: decomposeChannelMoments, Gradient: channelMomentsGradient,
			Follow: func(f Flow) (int, bool) {
				return f.throughAxes(pooledAxes(f.Operands[0].Type, f.Attrs.Bool("per_example")).Ints("axes")...)
			},
		},
		{
			Name: "ChannelNorm", Operands: 5, FirstConstant: 4, Attrs: attrKinds{"groups": ir.Int, "activation": ir.String}, DTypes: takes(floats),
			Doc: `(a - d) / e * b + c, and then the activation: "", "Relu" or "Relu6". b and c have an element for each channel, and d and e are ` +
				"like the results of ChannelMoments. The gradient of a includes theirs, so they must be its mean and √(variance + ε): with 0 groups over " +
				"the batch on all replicas, and else over each example's so many runs of channels.",
			Shape: single(channelNormShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return channelNormOf(attrs, in).Apply(ctx, out[0])
			},
			Decompose: func(b builder, c Call) []Value {
				_, _, y := b.channelNorm(c.Operands)
				if activation := c.Attrs.Text("activation"); activation != "" {
					y = b.op(activation, y)
				}
				return []Value{y}
			},
			Gradient: channelNormGradient,
		},
		{
			Name: "ChannelNormWeightGradient", Operands: 6, Attrs: activated, DTypes: takes(floats),
			Doc: "The gradients of c and d, given the gradient a of the ChannelNorm of b to f. They are summed only to the shape of e.",
			Shape: func(attrs Attrs, in []Type) ([]Type, error) {
				sum := in[4].WithDType(in[0].DType)
				return []Type{sum, sum}, cmp.Or(checkChannelNorm(attrs, in[1:]), checkGradient(in[0], in[1]))
			},
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return channelNormOf(attrs, in[1:]).WeightGradient(ctx, out[0], out[1], in[0])
			},
			Decompose: func(b builder, c Call) []Value {
				normal, _, y := b.channelNorm(c.Operands[1:])
				g, axes := b.beforeActivation(c.Attrs, c.Operands[0], y), pooledAxes(y.Type, c.Operands[4].Rank() == 2)
				return []Value{b.with("Sum", axes, b.op("Mul", g, normal)), b.with("Sum", axes, g)}
			},
			Follow: func(f Flow) (int, bool) {
				return f.throughAxes(pooledAxes(f.Operands[0].Type, f.Result.Rank() == 2).Ints("axes")...)
			},
		},
		{
			Name: "ChannelNormInputGradient", Operands: 8, Attrs: activated, DTypes: takes(floats),
			Doc: "The gradient of b, given the gradient a of the ChannelNorm of b to f. It is (a*c - h - g*(b - e)/f) / f, with a taken back " +
				"through the activation, and g and h in the shape of e.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				sum := in[4].WithDType(in[0].DType)
				return in[1], cmp.Or(checkChannelNorm(attrs, in[1:]), checkGradient(in[0], in[1]), checkGradient(in[6], sum), checkGradient(in[7], sum))
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return channelNormOf(attrs, in[1:]).InputGradient(ctx, out[0], in[0], in[6], in[7])
			},
			Decompose: func(b builder, c Call) []Value {
				normal, inverse, y := b.channelNorm(c.Operands[1:])
				g := b.op("Mul", b.beforeActivation(c.Attrs, c.Operands[0], y), c.Operands[2])
				throughMoments := b.op("MulAdd", normal, b.overPixels(c.Operands[6], y), b.overPixels(c.Operands[7], y))
				return []Value{b.op("Mul", b.op("Sub", g, throughMoments), b.scale(inverse, 0.5))}
			},
		},
	}
}

// activationBounds has the elementwise ops that a norm can end with. Each has a gradient named after it.
var activationBounds = map[string][2]float64{"": {math.NaN(), math.NaN()}, "Relu": {0, math.NaN()}, "Relu6": {0, 6}}

// EndsANorm reports whether an op can be the activation of a ChannelNorm.
func EndsANorm(name string) bool {
	_, ok := activationBounds[name]
	return ok
}

// ActivationBounds returns those within which a ChannelNorm holds its results. A NaN is no bound.
func ActivationBounds(attrs Attrs) (low, high float64) {
	bounds := activationBounds[attrs.Text("activation")]
	return bounds[0], bounds[1]
}

func channelNormOf(attrs Attrs, in []*tensor.Tensor) kernel.ChannelNorm {
	low, high := ActivationBounds(attrs)
	return kernel.ChannelNorm{X: in[0], Weight: in[1], Bias: in[2], Mean: in[3], Deviation: in[4], Low: low, High: high}
}

func channelMomentShape(x Type, perExample bool) (Type, error) {
	if len(pooledAxes(x, perExample).Ints("axes")) == 0 {
		return Type{}, invalid.Argument("shape %v has no axis to take moments over; add one of length 1 before the channels", x.Shape())
	}
	if perExample {
		return ir.NewType(tensor.Float64, tensor.Shape{x.Dim(0), x.Dim(-1)}), nil
	}
	return ir.NewType(tensor.Float64, tensor.Shape{x.Dim(-1)}), nil
}

func channelNormShape(attrs Attrs, in []Type) (Type, error) {
	if err := checkChannelNorm(attrs, in); err != nil {
		return Type{}, err
	}
	groups, channels := attrs.Int("groups"), in[0].Dim(-1)
	if groups < 0 || (groups > 0) != (in[3].Rank() == 2) || groups > 0 && (channels%groups != 0 || channels == 0) {
		return Type{}, invalid.Argument("%d groups do not suit moments of shape %v; they must divide the channels, or be 0 for the moments of a batch",
			groups, in[3].Shape())
	}
	return in[0], nil
}

// checkChannelNorm takes the five operands of ChannelNorm.
func checkChannelNorm(attrs Attrs, in []Type) error {
	moment, err := channelMomentShape(in[0], in[3].Rank() == 2)
	if err != nil {
		return err
	}
	channels := tensor.Shape{in[0].Dim(-1)}
	switch {
	case !in[1].Shape().Equal(channels) || !in[2].Shape().Equal(channels):
		return invalid.Argument("the weight is %v and the bias %v, but a value of shape %v needs shape %v", in[1], in[2], in[0].Shape(), channels)
	case !in[3].Fits(moment) || !in[4].Fits(moment):
		return invalid.Argument("the moments are %v and %v, but a value of shape %v needs %v", in[3], in[4], in[0].Shape(), moment)
	case !EndsANorm(attrs.Text("activation")):
		return invalid.Argument(`the activation is %q; it must be "", "Relu" or "Relu6"`, attrs.Text("activation"))
	}
	return sameDType(in[:3])
}

// pooledAxes returns the attributes of a reduction of x to the shape of its moments.
func pooledAxes(x Type, perExample bool) Attrs {
	var axes []int
	for axis := range x.Rank() - 1 {
		if axis > 0 || !perExample {
			axes = append(axes, axis)
		}
	}
	return Attrs{"axes": axes}
}

// overPixels makes a value in the shape of the moments of x broadcast against x.
func (b builder) overPixels(moment, x Value) Value {
	if moment.Rank() == 1 {
		return moment
	}
	return b.unreduced(pooledAxes(x.Type, true), moment)
}

// decomposeChannelMoments measures halves from the largest, in units of their range, so that nothing overflows and a
// constant is exact.
func decomposeChannelMoments(b builder, c Call) []Value {
	length := c.Operands[0].Shape().Len()
	if length == 0 {
		return []Value{b.fill(tensor.Float64, c.Results[0].Shape(), 0), b.fill(tensor.Float64, c.Results[0].Shape(), 0)}
	}
	x := b.scale(b.cast(c.Operands[0], tensor.Float64), 0.5)
	axes, count := pooledAxes(x.Type, c.Attrs.Bool("per_example")), b.scalar(x, float64(length/c.Results[0].Shape().Len()))
	mean := func(v Value) Value { return b.op("Div", b.with("Sum", axes, v), count) }

	largest := b.with("Max", axes, x)
	unit := b.op("Maximum", b.op("Sub", largest, b.with("Min", axes, x)), b.scalar(x, 0x1p-1022))
	scaled := b.op("Div", b.op("Sub", x, b.overPixels(largest, x)), b.overPixels(unit, x))
	offset := mean(scaled)
	centered := b.op("Sub", scaled, b.overPixels(offset, x))
	deviation := b.op("Mul", b.op("Sqrt", mean(b.op("Mul", centered, centered))), unit)
	return []Value{b.scale(b.op("MulAdd", offset, unit, largest), 2), b.scale(deviation, 2)}
}

// channelMomentsGradient gives a deviation of 0 no gradient. A norm needs it only for a second derivative.
func channelMomentsGradient(b builder, c Backward) []Value {
	x, mean, deviation := b.cast(c.Operands[0], tensor.Float64), c.Results[0], c.Results[1]
	constant := b.op("Equal", deviation, b.scalar(x, 0))
	deviation = b.op("Where", constant, b.scalar(x, 1), deviation)
	normal := b.op("Div", b.op("Sub", x, b.overPixels(mean, x)), b.overPixels(deviation, x))
	g := b.op("MulAdd", normal, b.overPixels(c.Gradients[1], x), b.overPixels(c.Gradients[0], x))
	count := b.with("Count", pooledAxes(x.Type, c.Attrs.Bool("per_example")), x)
	return []Value{b.cast(b.op("Div", g, count), c.Operands[0].DType)}
}

// channelNorm takes the steps of the kernel, from the five operands of ChannelNorm. It returns the normalized value,
// 2 / deviation, and the result before its activation.
func (b builder) channelNorm(in []Value) (normal, inverse, y Value) {
	x, half := in[0], b.scale(b.overPixels(in[3], in[0]), 0.5)
	rounded := b.cast(half, x.DType)
	centered := b.op("Sub", b.scale(x, 0.5), rounded)
	if x.DType != tensor.Float64 {
		centered = b.op("Sub", centered, b.cast(b.op("Sub", half, b.cast(rounded, tensor.Float64)), x.DType))
	}
	inverse = b.cast(b.op("Div", b.scalar(half, 2), b.overPixels(in[4], x)), x.DType)
	normal = b.op("Mul", centered, inverse)
	return normal, inverse, b.op("MulAdd", normal, in[1], in[2])
}

// beforeActivation takes a gradient back through the activation of y.
func (b builder) beforeActivation(attrs Attrs, g, y Value) Value {
	if activation := attrs.Text("activation"); activation != "" {
		return b.op(activation+"Gradient", g, y)
	}
	return g
}

// channelNormGradient hands the moments on as they are, and not as constants, so a second derivative finds its way through them.
func channelNormGradient(b builder, c Backward) []Value {
	weight, bias := c.Operands[1], c.Operands[2]
	attrs, operands := Attrs{"activation": c.Attrs.Text("activation")}, append([]Value{c.Gradients[0]}, c.Operands...)
	sums := b.Emit(2, "ChannelNormWeightGradient", attrs, operands...)
	gradients := make([]Value, 3)
	if c.Wanted[0] {
		means := b.sharedMeans(c, b.op("Mul", sums[0], weight), b.op("Mul", sums[1], weight))
		gradients[0] = b.with("ChannelNormInputGradient", attrs, append(operands, means...)...)
	}
	for i, like := range []Value{weight, bias} {
		if gradients[1+i] = sums[i]; c.Wanted[1+i] && !sums[i].Fits(like.Type) {
			gradients[1+i] = b.op("SumLike", sums[i], like)
		}
	}
	return gradients[:3:3]
}

// sharedMeans turns sums in the shape of a norm's moments into means over all the elements that share a moment.
func (b builder) sharedMeans(c Backward, sums ...Value) []Value {
	x, groups := c.Operands[0], c.Attrs.Int("groups")
	count := b.with("Count", pooledAxes(x.Type, groups > 0), x)
	switch {
	case groups > 0:
		size := x.Dim(-1) / groups
		count = b.scale(count, float64(size))
		for i, sum := range sums {
			grouped := b.reshape(sum, -1, groups, size)
			sums[i] = b.op("ReshapeLike", b.op("BroadcastLike", b.alongRows("Sum", grouped), grouped), sum)
		}
	case x.Kind == ir.PerDevice:
		count = b.scalar(x, float64(x.Len(c.Devices.Replicas(x))/max(x.Dim(-1), 1)))
		sums = b.Emit(len(sums), "AllReduce", Attrs{"reduction": "sum"}, sums...)
	}
	for i, sum := range sums {
		sums[i] = b.op("Div", sum, count)
	}
	return sums
}
