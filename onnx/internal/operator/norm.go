package operator

import (
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/moments"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func normOperators() []*Operator {
	return []*Operator{
		{
			Name: "BatchNormalization", Inputs: "X scale B input_mean input_var", Outputs: 5, Attributes: "epsilon momentum training_mode spatial is_test",
			Note: "in training, spans the replicas and updates its statistics as PyTorch does", Compute: widened(batchNorm),
		},
		{Name: "InstanceNormalization", Inputs: "input scale B", Attributes: "epsilon", Compute: widened(one(func(n *Node, in []Array) Array {
			return groupNorm(in[0], in[1], in[2], in[0].Dim(1), epsilon(n))
		}))},
		{Name: "GroupNormalization", Inputs: "X scale bias", Attributes: "epsilon num_groups stash_type", Compute: widened(one(func(n *Node, in []Array) Array {
			x, scale, bias, groups := in[0], in[1], in[2], n.Positive("num_groups")
			if size := x.Dim(1) / groups; n.Opset < 21 && scale.Len() == groups { // they are then for each group
				scale, bias = repeated(scale, 1, size).Merge(0, 2), repeated(bias.Reshape(groups), 1, size).Merge(0, 2)
			}
			return groupNorm(x, scale, bias, groups, epsilon(n))
		}))},
		{Name: "LayerNormalization", Inputs: "X Scale B?", Outputs: 3, Attributes: "axis epsilon stash_type", Compute: layerNormalization},
		{Name: "RMSNormalization", Inputs: "X scale", Attributes: "axis epsilon stash_type", Compute: one(func(n *Node, in []Array) Array {
			return rowNorm(wide(in[0]), n.Int("axis", -1), wide(in[1]), Array{}, epsilon(n), false).Cast(in[1].DType())
		})},
		function("LpNormalization", "axis p", func(n *Node, x Array) Array {
			axis, p := n.Int("axis", -1), n.Int("p", 2)
			require(p == 1 || p == 2, "its attribute p is %d, and must be 1 or 2", p)
			size := length(x, axis)
			if p == 1 {
				size = x.Unary(ops.Abs).Reduce(ops.Sum, axis)
			}
			return x.Div(size.Equal(x.Scalar(0)).Where(x.Scalar(1), size))
		}),
		function("MeanVarianceNormalization", "axes", func(n *Node, x Array) Array {
			axes := attribute(n.Attributes, "axes", []int{0, 2, 3})
			centred := x.Sub(mean(x, axes...))
			return centred.Div(mean(centred.Mul(centred), axes...).Unary(ops.Sqrt).Plus(1e-9))
		}),
		function("LRN", "alpha beta bias size", func(n *Node, x Array) Array {
			size := n.Positive("size")
			across := []window{{size: size, stride: 1, dilation: 1, before: (size - 1) / 2, after: size / 2, length: x.Dim(1), places: x.Dim(1)}}
			rows := x.Mul(x).Merge(2, x.Rank()).MoveAxis(1, 2)
			squares := windowMeans(rows, across).MoveAxis(2, 1).Cut(2, spatial(x)...)
			return x.Div(power(squares.Times(n.Float("alpha", 1e-4)).Plus(n.Float("bias", 1)), x.Scalar(n.Float("beta", 0.75))))
		}),
		{
			Name: "Dropout", Inputs: "data #ratio? #training_mode?", Outputs: 2, Attributes: "ratio seed is_test",
			Note: "in training, draws from the step's seed", Compute: dropout,
		},
	}
}

func epsilon(n *Node) float64 { return n.Float("epsilon", 1e-5) }

// wide converts a half type to float32.
func wide(x Array) Array {
	if !x.IsZero() && catalog.IsHalf(x.DType()) {
		return x.Cast(tensor.Float32)
	}
	return x
}

// ExportedForTraining reports whether a BatchNormalization with so many outputs takes the statistics of its batch.
func ExportedForTraining(a Attributes, opset, outputs int) bool {
	if opset < 14 {
		return outputs > 1
	}
	return a["training_mode"] != nil && a["training_mode"] != 0
}

func batchNorm(n *Node, in []Array) []Array {
	x := in[0]
	if x.Rank() == 1 {
		return append([]Array{}, batchNorm(n, append([]Array{x.Unsqueeze(1)}, in[1:]...))[0].Squeeze(1))
	}
	if !n.Bool("spatial", true) && x.Rank() > 2 { // each position is a channel
		flat := []Array{x.Merge(1, x.Rank()), in[1].Reshape(-1), in[2].Reshape(-1), in[3].Reshape(-1), in[4].Reshape(-1)}
		require(len(n.Wanted) == 1, "it can be trained only with spatial=1")
		return []Array{batchNorm(n, flat)[0].Cut(1, x.Shape()[1:]...)}
	}
	scale, bias := in[1].Cast(x.DType()), in[2].Cast(x.DType())
	// A model that uses the new statistics asks for them in any mode.
	if ExportedForTraining(n.Attributes, n.Opset, len(n.Wanted)) && (slices.Contains(n.Wanted[1:], true) || n.trains()) {
		return trainBatchNorm(n, x, scale, bias, in[3], in[4])
	}
	factor := normFactor(n, scale, in[4])
	return []Array{x.Sub(perChannel(in[3].Cast(x.DType()), x)).Mul(perChannel(factor, x)).Add(perChannel(bias, x))}
}

func normFactor(n *Node, scale, variance Array) Array {
	return scale.Div(variance.Cast(scale.DType()).Plus(epsilon(n)).Unary(ops.Sqrt))
}

func trainBatchNorm(n *Node, x, scale, bias, oldMean, oldVariance Array) []Array {
	for _, vector := range []Array{scale, bias, oldMean, oldVariance} {
		perChannel(vector, x)
	}
	rows, back := x.WithLast(1)
	letters := array.Letters(x.Rank() - 1)
	var count float64
	results := array.Apply(letters+",,->"+letters+",,", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		defer span.Intend((*step.Scope)(s))() // the statistics of a micro-batch are its own
		count = float64(in[0].Len() / max(in[1].Len(), 1))
		require(count >= 2, "a variance needs more than one value for each channel; choose a batch size, and a micro-batch size, that leave no single example over")
		m := moments.OfBatch(s, in[0], epsilon(n))
		return []ops.Handle{m.Normalize(s, in[0], in[1], in[2]), ops.Reshape(s, m.Mean, -1), ops.Reshape(s, m.VarianceTimes(s, 1), -1)}
	}, rows.OnDevice(), scale, bias)
	keep := n.Float("momentum", 0.9)
	blend := func(old, batch Array, share float64) Array {
		return old.Times(keep).Add(batch.Times(share).Cast(old.DType()))
	}
	if v := n.Variables[3]; v != nil && n.Scope.Mode() == ops.Training {
		v.Assign(n.Scope, blend(oldMean, results[1], 1-keep).Cast(v.Type().DType).Mirror())
	}
	if v := n.Variables[4]; v != nil && n.Scope.Mode() == ops.Training { // ONNX's output is biased, and PyTorch's state is not
		v.Assign(n.Scope, blend(oldVariance, results[2], (1-keep)*count/(count-1)).Cast(v.Type().DType).Mirror())
	}
	if !slices.Contains(n.Wanted[1:], true) {
		return []Array{back(results[0])}
	}
	return []Array{back(results[0]), blend(oldMean, results[1], 1-keep), blend(oldVariance, results[2], 1-keep), results[1].Cast(x.DType()), results[2].Cast(x.DType())}
}

func groupNorm(x, scale, bias Array, groups int, epsilon float64) Array {
	perChannel(scale, x)
	perChannel(bias, x)
	require(groups > 0 && x.Dim(1)%groups == 0, "%d groups do not divide the channels of %v", groups, x)
	if x.Rank() == 2 {
		return groupNorm(x.Unsqueeze(2), scale, bias, groups, epsilon).Squeeze(2)
	}
	return array.One("n,,->n", func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return moments.GroupNorm(s, in[0], in[1], in[2], groups, epsilon)
	}, x.MoveAxis(1, -1), scale, bias).MoveAxis(-1, 1)
}

func layerNormalization(n *Node, in []Array) []Array {
	x, axis := wide(in[0]), in[0].Axis(n.Int("axis", -1))
	y := rowNorm(x, axis, wide(in[1]), wide(in[2]), epsilon(n), true).Cast(in[0].DType())
	if !n.Wants(1) && !n.Wants(2) {
		return []Array{y}
	}
	axes, stash := array.Axes(axis, x.Rank()), n.DType("stash_type", tensor.Float32)
	centre := mean(x, axes...)
	centred := x.Sub(centre)
	return []Array{y, centre.Cast(stash), mean(centred.Mul(centred), axes...).Plus(epsilon(n)).Unary(ops.Rsqrt).Cast(stash)}
}

// rowNorm is a layer norm or an RMS norm over all axes from the given one on. The scale and the bias broadcast, and may be zero.
func rowNorm(x Array, axis int, scale, bias Array, epsilon float64, centres bool) Array {
	axis = x.Axis(axis)
	row := x.Shape()[axis:]
	if x.Len() == 0 {
		return x
	}
	// The kernel takes those that are the same for all rows.
	fits := func(p Array) bool {
		return !p.IsZero() && !p.HasExamples() && p.DType() == x.DType() && p.Len() == row.Len() && p.Rank() <= x.Rank() && p.WithRank(x.Rank()).Shape()[axis:].Equal(row)
	}
	vector := func(p *Array, neutral float64) Array {
		if !fits(*p) {
			return x.Scalar(neutral).Expand(row.Len())
		}
		taken := p.Reshape(-1)
		*p = Array{}
		return taken
	}
	parameters := []Array{vector(&scale, 1), x.Scalar(0).Expand(row.Len())}
	if scale.IsZero() && centres {
		parameters[1] = vector(&bias, 0)
	}
	y := x.Merge(axis, x.Rank()).Rowwise(axis, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		if centres {
			return ops.LayerNorm(s, in[0], in[1], in[2], epsilon)
		}
		return ops.RMSNorm(s, in[0], in[1], epsilon)
	}, parameters...).Cut(axis, row...)
	if !scale.IsZero() {
		y = y.Cast(scale.DType()).Mul(scale)
	}
	if !bias.IsZero() {
		y = y.Add(bias)
	}
	return y
}

// DropoutRatio returns the share that a Dropout drops now.
func DropoutRatio(n *Node, ratio, training Array) float64 {
	share, exportedForTraining := n.Float("ratio", 0.5), n.Opset < 7 && !n.Bool("is_test", false)
	if !ratio.IsZero() {
		share = ratio.Float()
	}
	if !training.IsZero() {
		exportedForTraining = training.Int() != 0
	}
	modeIsGiven := len(n.Given) > 2 && n.Given[2] // and so is its user's to set
	if !exportedForTraining || share == 0 || !modeIsGiven && !n.trains() {
		return 0
	}
	require(0 < share && share <= 1, "its ratio is %v, and must be from 0 to 1", share)
	return share
}

func dropout(n *Node, in []Array) []Array {
	x, kept := in[0], n.Known(true).Expand(in[0].Shape()...)
	if ratio := DropoutRatio(n, in[1], in[2]); ratio > 0 {
		draws := x.Random(wide(x.Scalar(0)).DType(), false)
		kept = draws.Binary(ops.GreaterEqual, draws.Scalar(ratio))
		if ratio < 1 {
			x = x.Times(1 / (1 - ratio))
		}
		x = kept.Where(x, x.Scalar(0))
	}
	if n.Opset < 10 {
		kept = kept.Cast(x.DType())
	}
	return []Array{x, kept}
}
