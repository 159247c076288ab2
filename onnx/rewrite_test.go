package onnx_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
)

var (
	numbers = []string{
		"half = Constant value=0.5", "one = Constant value=1.0", "two = Constant value=2.0", "root = Constant value=1.4142135",
		"tiny = Constant value=1e-5", "last : -1,", "channels : 1,",
	}

	gelu      = []string{"a = Div x root", "inner = Erf a", "b = Add inner one", "c = Mul x b", "z = Mul c half"}
	layerNorm = []string{
		"mean = ReduceMean x last", "centred = Sub x mean", "squares = Pow centred two", "inner = ReduceMean squares last",
		"a = Add inner tiny", "b = Sqrt a", "c = Div centred b", "scale ~ 8", "bias ~ 8", "d = Mul c scale", "z = Add d bias",
	}
	// The heads of x, which is [examples, 6, 4, 8], are along axis 2.
	scores = []string{"k ~ 8,8", "keys = MatMul x k", "q = Transpose x perm=0,2,1,3", "kt = Transpose keys perm=0,2,3,1", "raw = MatMul q kt"}
	mixing = []string{"mixed = MatMul inner q", "z = Transpose mixed perm=0,2,1,3"}
	// The first query sees no key.
	visible = []string{"places ~ 6,6", "triangle = Trilu places below upper=0", "below : -1", "visible = Cast triangle to=9"}
)

func changed(lines []string, pairs ...string) []string {
	return strings.Split(strings.NewReplacer(pairs...).Replace(strings.Join(lines, "\n")), "\n")
}

// A model whose inner value is an output too stays as it is spelled, so it says what the fused op must give.
func TestWhatIsSpelledOutReachesItsFusedOp(t *testing.T) {
	for _, c := range []struct {
		name, op string // without an op, nothing may be fused
		lines    []string
	}{
		{"GELU", "Gelu", gelu},
		{"GELU with another number", "", changed(gelu, "c half", "c two")},
		{"GELU by tanh", "GeluTanh", []string{
			"k = Constant value=0.044715", "l = Constant value=0.7978846", "three = Constant value=3.0",
			"a = Pow x three", "b = Mul a k", "c = Add x b", "d = Mul c l",
			"inner = Tanh d", "e = Add one inner", "f = Mul half x", "z = Mul f e",
		}},
		{"SiLU", "Silu", []string{"inner = Sigmoid x", "z = Mul inner x"}},
		{"a layer norm", "LayerNorm", layerNorm},
		{"a layer norm of channels", "LayerNorm", changed(layerNorm, " last", " channels", "~ 8", "~ 6,1,1")},
		{"a layer norm with a residual for its bias", "LayerNorm", changed(layerNorm, "d bias", "d x")},
		{"a mean and a variance over other axes", "", changed(layerNorm, "x last", "x channels")},
		{"an RMS norm", "RMSNorm", []string{"a = Mul x x", "inner = ReduceMean a last", "b = Add inner tiny", "c = Sqrt b", "d = Reciprocal c", "z = Mul x d"}},
		{"a group norm", "ChannelNorm", []string{
			"grouped : 0,2,-1", "s ~ 2", "b ~ 2", "inner = Reshape x grouped", "normal = InstanceNormalization inner s b", "shape = Shape x", "z = Reshape normal shape",
		}},
		{"attention", "Attention", slices.Concat(scores, []string{"a = Div raw two", "mask ~ 4,1,6", "b = Add mask a", "inner = Softmax b"}, mixing)},
		{"attention with a learned scale", "Attention", slices.Concat(scores, []string{"scale ~ 4,1,1", "a = Mul raw scale", "inner = Softmax a"}, mixing)},
		{"attention that fills", "Attention", slices.Concat(scores, visible, []string{"low = Constant value=-3.4e38", "a = Where visible raw low", "inner = Softmax a"}, mixing)},
		{"attention that fills twice", "Attention", slices.Concat(scores, visible, []string{
			"low = Constant value=-1e9", "hidden = Not visible", "large = Constant value=300.0", "scaled = Mul raw large",
			"a = Where visible scaled low", "b = Where hidden a low", "inner = Softmax b",
		}, mixing)},
		{"attention that fills with little", "", slices.Concat(scores, visible, []string{"a = Where visible raw two", "inner = Softmax a"}, mixing)},
		{"attention with a scale for each key", "", slices.Concat(scores, []string{"scale ~ 6", "a = Mul raw scale", "inner = Softmax a"}, mixing)},
		{"a softmax over the queries", "", slices.Concat(scores, []string{"inner = Softmax raw axis=2"}, mixing)},
	} {
		t.Run(c.name, func(t *testing.T) {
			d, x := kit.Parallel(t, 2), random(9, 3, 6, 4, 8)
			lines := slices.Concat(numbers, []string{"w ~ 8", "x = Mul input w"}, c.lines)
			fused := modelOf(20, "input float32 ?,6,4,8 -> z", lines...).load(t, d)
			spelled := modelOf(20, "input float32 ?,6,4,8 -> z inner", lines...).load(t, d)
			near(t, mustCall(t, d, fused, sharded, x), mustCall(t, d, spelled, sharded, x)[:1])
			kit.OK(t, agree(gradients(t, d, fused, sharded, x), gradients(t, d, spelled, sharded, x), 1e-3, 1e-3))
			counts := opsOf(t, d, fused, ops.Inference, x)
			for _, op := range []string{"Gelu", "GeluTanh", "Silu", "LayerNorm", "RMSNorm", "ChannelNorm", "Attention"} {
				if (counts[op] == 1) != (op == c.op) {
					t.Errorf("there are %d of %s in %v", counts[op], op, counts)
				}
			}
			if c.op == "Attention" && counts["Transpose"] > 0 {
				t.Errorf("attention moves its operands: %v", counts)
			}
		})
	}
}

// convnet has a batch norm in the given mode, and its input is [examples, 3, 8, 8].
func convnet(trainingMode int) source {
	return modelOf(20, "x float32 ?,3,8,8 -> y",
		"first ~ 4,3,3,3", "scale ~ 4", "bias ~ 4", "mean ~ 4", "variance : 0.5,1.0,2.0,3.0", "second ~ 4,4,3,3", "shift ~ 4", "gate ~ 4,1,1",
		"a = Conv x first pads=1,1,1,1", fmt.Sprint("b = BatchNormalization a scale bias mean variance training_mode=", trainingMode), "c = Relu b",
		"d = Conv c second shift pads=1,1,1,1", "e = Add d c", "f = Mul e gate", "g = MaxPool f kernel_shape=2,2 strides=2,2", "h = Concat g g axis=1",
		"i = GlobalAveragePool h", "y = Flatten i")
}

func TestAConvnetTransposesOnlyItsInput(t *testing.T) {
	d := kit.Parallel(t, 2)
	kit.Equal(t, opsOf(t, d, convnet(1).load(t, d), ops.Training, random(9, 3, 3, 8, 8))["Transpose"], 1)
}

func TestABatchNormIsFoldedForInference(t *testing.T) {
	d, x := kit.Parallel(t, 2), random(9, 3, 3, 8, 8)
	want := mustCall(t, d, convnet(1).load(t, d), sharded, x)
	near(t, mustCall(t, d, convnet(0).load(t, d), sharded, x), want)
	served := convnet(1).load(t, d, onnx.WithoutTraining())
	near(t, mustCall(t, d, served, sharded, x), want)
	counts := opsOf(t, d, served, ops.Training, x)
	kit.Equal(t, []int{counts["Sub"], counts["Sqrt"], counts["ChannelNorm"], counts["Mul"]}, []int{0, 0, 0, 1})
}
