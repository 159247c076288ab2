package nn_test

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func convnetLayer(b *nn.Builder, name string) nn.Layer {
	stride, padding, dilation, groups, more := ops.WithStride, ops.WithPadding, ops.WithDilation, ops.WithGroups, ops.WithOutputPadding
	switch name {
	case "grouped":
		return nn.NewRectangularConv2D(b, name, 4, 6, 1, 3, stride(2, 1), padding(0, 1), groups(2))
	case "depthwise":
		return nn.NewConv2D(b.WithBias(false), name, 9, 9, 3, stride(2), padding(1), groups(9))
	case "multiplied":
		return nn.NewConv2D(b, name, 2, 4, 2, groups(2))
	case "dilated":
		return nn.NewConv2D(b, name, 2, 3, 3, stride(1, 2), padding(2, 3), dilation(2, 3))
	case "transposed":
		return nn.NewConvTranspose2D(b, name, 2, 3, 3, stride(2), padding(1), more(1))
	case "transposed groups":
		return nn.NewRectangularConvTranspose2D(b.WithBias(false), name, 4, 2, 2, 3, stride(1, 2), padding(1), more(1, 2), groups(2), dilation(2, 3))
	case "sequence":
		return nn.NewConv1D(b, name, 4, 2, 3, stride(2), padding(2), dilation(2), groups(2))
	case "transposed sequence":
		return nn.NewConvTranspose1D(b, name, 3, 3, 4, stride(3), padding(1), more(2), groups(3))
	case "global average":
		return nn.GlobalAveragePool()
	case "global max":
		return nn.GlobalMaxPool()
	case "relu6":
		return nn.Sequential{nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Scale(s, x, 6) }), nn.ReLU6()}
	case "batch norm":
		return nn.Sequential{nn.NewBatchNorm(b, name+".0", 19), nn.ReLU()}
	case "batch norm of vectors":
		return nn.NewBatchNorm(b, name, 3)
	case "group norm":
		return nn.Sequential{nn.NewGroupNorm(b, name+".0", 2, 6), nn.ReLU6()}
	case "group norm of vectors":
		return nn.NewGroupNorm(b, name, 2, 8)
	case "instance norm":
		return nn.NewGroupNorm(b, name, 3, 3)
	}
	return nil
}

func TestTheLayersOfConvnetsAgreeWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/convnet.safetensors", func(b *nn.Builder, name string) function.Body { return forward(convnetLayer(b, name)) })
}

func TestFiltersStartWithinTheFanInOfTheirGroup(t *testing.T) {
	d := kit.CPU(t, 0)
	for fanIn, define := range map[float64]func(*nn.Builder) *variable.Variable{
		4 * 9: func(b *nn.Builder) *variable.Variable {
			return nn.NewConv2D(b, "c", 16, 32, 3, ops.WithGroups(4)).Weight
		},
		8 * 9: func(b *nn.Builder) *variable.Variable {
			return nn.NewConvTranspose2D(b, "c", 16, 32, 3, ops.WithGroups(4)).Weight
		},
	} {
		weight := build(t, d, define)
		kit.Run(t, d, func(s *ops.Scope) {
			if largest := slices.Max(values(t, s, weight.Read(s))) * math.Sqrt(fanIn); largest > 1 || largest < 0.98 {
				t.Errorf("the largest weight is %v of the bound for a fan-in of %v", largest, fanIn)
			}
		})
	}
}

// The first derivative of a norm takes a short cut past its moments, which the second must not.
func TestNormsHaveSecondDerivatives(t *testing.T) {
	d := kit.Parallel(t, 3)
	weight, bias := kit.Variable(t, d, "weight", []float64{1, -2, 3, 0.5}), kit.Variable(t, d, "bias", []float64{0, 1, 2, -1})
	x := [2][2][4]float64{{{1, 2, 7, 3}, {-1, 2, 0, 1}}, {{0.5, 2, 1, -2}, {2, 2, -3, 0}}} // with a constant channel
	for _, norm := range []nn.Layer{
		&nn.GroupNorm{Weight: weight, Groups: 2, Epsilon: 0.1},
		&nn.BatchNorm{
			Weight: weight, Bias: bias, Batches: kit.Variable(t, d, "batches", int64(0)), Epsilon: 0.1,
			RunningMean: kit.Variable(t, d, "mean", [4]float64{}), RunningVariance: kit.Variable(t, d, "variance", [4]float64{}),
		},
	} {
		kit.OK(t, testutil.CheckGradient(t.Context(), d, func(s *ops.Scope, in []ops.Handle) ops.Handle {
			tape := autodiff.Record(s)
			return tape.Gradient(parallel.Sum(s, ops.Tanh(s, norm.Forward(s.In(ops.Training), in[0]))), in[0])
		}, testutil.Sharded{Data: x}))
	}
}

func TestAGroupNormNeedsNoSquareToBeInRange(t *testing.T) {
	d, third := kit.CPU(t, 0), 1/math.Sqrt(3)
	norm := build(t, d, func(b *nn.Builder) *nn.GroupNorm { return nn.NewGroupNorm(b, "n", 1, 2) })
	kit.Run(t, d, func(s *ops.Scope) {
		x := ops.Const(s, [][][]float32{{{-3e38, 3e38}, {3e38, 3e38}}, {{7.7e19, 7.7e19}, {7.7e19, 7.7e19}}, {{1 << 30, 1<<30 + 128}, {1 << 30, 1<<30 + 128}}})
		kit.Equal(t, values(t, s, norm.Forward(s, x)), []float64{-3 * third, third, third, third, 0, 0, 0, 0, -1, 1, -1, 1}, testutil.TensorsWithin(1e-5, 0))
	})
}

func TestReplicasMayConvolveSequencesOfTheirOwnLengths(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		x, filters := parallel.Pack(s, [][][]float32{{{1}, {2}, {3}}}, [][][]float32{{{4}, {5}}}), ops.Const(s, [][][]float32{{{1, 10}}})
		narrowed, widened := parallel.Unpack(s, ops.Conv1D(s, x, filters)), parallel.Unpack(s, ops.ConvTranspose1D(s, x, filters))
		kit.Is(t, narrowed[0], [][][]float32{{{21}, {32}}})
		kit.Is(t, narrowed[1], [][][]float32{{{54}}})
		kit.Is(t, widened[1], [][][]float32{{{4}, {45}, {50}}})
	})
}

func TestMisusedConvnetLayersSayWhatIsWrong(t *testing.T) {
	d := kit.CPU(t, 0)
	flat := func(layer nn.Layer) nn.Layer { return nn.Sequential{nn.Func(firstRow), layer} }
	bare := func(op func(*ops.Scope, ops.Handle, ops.Handle, ...ops.WindowOption) ops.Handle, groups int, filters ...int) nn.Func {
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			return op(s, x, ops.Fill(s, tensor.Float32, 0, filters...), ops.WithGroups(groups))
		}
	}
	for words, layer := range build(t, d, func(b *nn.Builder) map[string]nn.Layer {
		return map[string]nn.Layer{
			"3 groups do not divide":     bare(ops.Conv2D, 3, 3, 1, 1, 1),
			"each of 2 groups has 2":     bare(ops.Conv2D, 2, 2, 1, 1, 1),
			"a window of [5 5] does not": nn.NewConv2D(b, "c", 4, 1, 3, ops.WithDilation(2)),
			"dilation [0 0] must":        nn.NewConv2D(b, "d", 4, 1, 1, ops.WithDilation(0)),
			"less than the stride":       nn.NewConvTranspose2D(b, "e", 4, 1, 1, ops.WithOutputPadding(1)),
			"give no result":             nn.NewConvTranspose2D(b, "f", 4, 1, 3, ops.WithPadding(3)),
			"each needs 3 axes":          bare(ops.Conv1D, 1, 1, 4, 1),
			"it is one number":           flat(nn.NewConv1D(b, "h", 4, 1, 1, ops.WithStride(1, 2))),
			"only a transposed":          nn.NewConv2D(b, "i", 4, 1, 1, ops.WithOutputPadding(1)),
			"ops.Slice after":            nn.NewConvTranspose2D(b, "l", 4, 1, 1, ops.WithPadding(2)),
			"a pooling has no dilation":  nn.MaxPool2D(2, ops.WithDilation(2)),
			`5 groups of "j" do not`:     &nn.GroupNorm{Weight: b.Parameter("j", nil, 4), Groups: 5},
			"the layer's 2 features":     nn.NewGroupNorm(b, "k", 1, 2),
			"needs axes to pool":         flat(flat(nn.GlobalMaxPool())),
		}
	}) {
		kit.Refused(t, d, func(s *ops.Scope) { layer.Forward(s, ops.Const(s, [1][3][3][4]float32{})) }, words)
	}
	_, _, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) nn.Layer { return nn.NewConv1D(b, "c", 4, 6, 1, ops.WithGroups(4)) })
	kit.Error(t, err, tensor.InvalidArgument, `4 groups of "c"`)
}
