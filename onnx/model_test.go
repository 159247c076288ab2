package onnx_test

import (
	"math"
	"slices"
	"sync"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func TestWeightsAreTrainedAndSettingsAreNot(t *testing.T) {
	d := kit.CPU(t, 0)
	source := convnet(1)
	more := graphOf("->", "low : 0.0", "high : 6.0", "scales : 1.0,2.0", "mask : 0.0,-inf", "temperature : 2.0", "unused ~ 3", "fixed = Constant value=1.0,2.0",
		"j = Clip y low high", "k = Resize j _ scales", "l = Div k temperature", "m = Mul mask fixed")
	source.Graph.Initializers, source.Graph.Nodes = append(source.Graph.Initializers, more.Initializers...), append(source.Graph.Nodes, more.Nodes...)
	source.Graph.Outputs = graphOf("-> l m").Outputs
	want := map[string]bool{"first": true, "scale": true, "bias": true, "mean": false, "variance": false, "second": true, "shift": true, "gate": true, "temperature": true}
	kit.Equal(t, trainable(source.load(t, d)), want)
	for name := range want {
		want[name] = name == "gate"
	}
	kit.Equal(t, trainable(source.load(t, d, onnx.WithTrained(func(name string) bool { return name == "gate" || name == "mean" }))), want)
}

func TestWeightsMayBeConstantNodes(t *testing.T) {
	m := modelOf(20, "x float32 ?,2 -> y", "w = Constant value=1.0,2.0", "half = Constant value=0.5", "a = Mul x w", "y = Mul a half").load(t, kit.CPU(t, 0))
	kit.Equal(t, trainable(m), map[string]bool{"w": true})
}

func TestParametersThatPyTorchMergedAreApart(t *testing.T) {
	source := modelOf(20, "x float32 ?,2 -> y", "a ~ 2", "b = Identity a", "c = Mul x a", "y = Add c b")
	kit.Equal(t, trainable(source.load(t, kit.CPU(t, 0))), map[string]bool{"a": true})
	source.ProducerName = new("pytorch")
	kit.Equal(t, trainable(source.load(t, kit.CPU(t, 0))), map[string]bool{"a": true, "b": true})
}

func TestWhatTorchExportMarksAsNoParameterIsNone(t *testing.T) {
	source := modelOf(20, "x float32 ?,2 -> y", "weight ~ 2", "turned ~ 2", "buffer ~ 2", "table ~ 2", "number : 2.0", "y = Sum x weight turned buffer table number")
	entry := func(key, value string) []*pb.Entry { return []*pb.Entry{{Key: &key, Value: &value}} }
	source.Graph.Metadata = entry("pkg.torch.export.ExportedProgram.graph_signature", "p_w: PARAMETER target='weight'\np_o: PARAMETER target='other'")
	source.Graph.ValueInfos = []*pb.ValueInfo{
		{Name: new("turned"), Metadata: entry("pkg.onnxscript.optimizer.folded_from", "['other']")},
		{Name: new("table"), Metadata: entry("pkg.onnxscript.optimizer.folded_from", "['arange']")},
		{Name: new("buffer"), Metadata: entry("pkg.torch.export.graph_signature.InputSpec.kind", "BUFFER")},
	}
	kit.Equal(t, trainable(source.load(t, kit.CPU(t, 0))), map[string]bool{"weight": true, "turned": true})
}

func TestABatchNormSpansTheReplicasAsTheLayerDoes(t *testing.T) {
	d, x := kit.Parallel(t, 3), random(9, 2, 4)
	m := modelOf(20, "x float32 ?,4 -> y", "scale : 1.0,1.0,1.0,1.0", "bias : 0.0,0.0,0.0,0.0", "mean : 0.0,0.0,0.0,0.0", "variance : 1.0,1.0,1.0,1.0",
		"y, newMean, newVariance = BatchNormalization x scale bias mean variance training_mode=1").load(t, d)
	layer, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) *nn.BatchNorm { return nn.NewBatchNorm(b, "norm", 4) })
	kit.OK(t, err)
	defer kit.Destroy(t, variables...)
	results := func(l nn.Layer, state []*variable.Variable, mode ops.Mode) []*tensor.Tensor {
		all := []*tensor.Tensor{kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle { return parallel.AllGather(s, l.Forward(s.In(mode), sharded(s, x))) }))}
		for _, v := range state[2:4] {
			all = append(all, kit.Must(ops.Eval(t.Context(), d, v.Read)))
		}
		return all
	}
	for _, mode := range []ops.Mode{ops.Training, ops.Training, ops.Inference} {
		near(t, results(m, m.Variables(), mode), results(layer, variables, mode))
	}
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { m.Forward(s, sharded(s, x)) }), tensor.FailedPrecondition, `node "at y"`, "ops.Training")
}

func TestDropoutFollowsTheModeAndNotTheReplicas(t *testing.T) {
	x := random(9, 5, 4, 16)
	source := modelOf(20, "x float32 ?,4,16 -> y", "half : 0.5", "yes : true", "t = Transpose x perm=1,0,2", "dropped = Dropout t half yes", "y = Transpose dropped perm=1,0,2")
	in := func(mode ops.Mode, replicas int, options ...onnx.Option) *tensor.Tensor {
		d := kit.Parallel(t, replicas)
		m := source.load(t, d, options...)
		return kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle { return parallel.AllGather(s, m.Forward(s.In(mode), sharded(s, x))) }, ops.WithSeed(1, 2)))
	}
	want := in(ops.Training, 1)
	zeros := len(slices.DeleteFunc(floats(want), func(f float64) bool { return f != 0 }))
	if zeros < x.Len()/3 || zeros > 2*x.Len()/3 {
		t.Errorf("%d of %d elements are dropped", zeros, x.Len())
	}
	kit.Equal(t, []*tensor.Tensor{in(ops.Training, 7), in(ops.Training, 3, onnx.WithoutTracing()), in(ops.Inference, 3), in(ops.Training, 3, onnx.WithoutTraining())},
		[]*tensor.Tensor{want, want, x, x})
}

func TestDropoutObeysAModeThatComesFromAnInput(t *testing.T) {
	d, x := kit.CPU(t, 0), random(9, 2, 4, 4)
	m := modelOf(20, "x float32 ?,4,4; serving bool - -> y",
		"all : 1.0", "training = Not serving", "scores = MatMul x x", "weights = Softmax scores", "kept = Dropout weights all training", "y = MatMul kept x").load(t, d)
	largest := func(serving bool) float64 {
		return floats(kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
			return ops.Max(s, ops.Abs(s, m.Call(s.In(ops.Inference), ops.Const(s, x), ops.Const(s, serving))[0]))
		}, ops.WithSeed(1, 2))))[0]
	}
	if largest(true) == 0 || largest(false) != 0 {
		t.Errorf("the largest output is %v when serving, and %v when all is dropped", largest(true), largest(false))
	}
}

// The values are those of PyTorch, or for opset 10 of onnxruntime.
func TestResizeAgreesWithWhatExportedIt(t *testing.T) {
	d := kit.CPU(t, 0)
	x := kit.Must(tensor.From([][]float32{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}}))
	for _, c := range []struct {
		opset int
		lines []string
		want  []float64
	}{
		{20, []string{"scales : 1.0,0.45", "y = Resize x _ scales mode=linear coordinate_transformation_mode=align_corners"}, []float64{0, 3, 6, 9}},
		{20, []string{"scales : 1.0,0.7", "y = Resize x _ scales nearest_mode=floor coordinate_transformation_mode=asymmetric"}, []float64{0, 1, 2, 4, 5, 7, 8}},
		{10, []string{"scales : 1.5,0.4", "y = Resize x scales"}, []float64{0, 3, 5, 8}},
	} {
		source := modelOf(c.opset, "x float32 1,10 -> y", c.lines...)
		source.ProducerName = new("pytorch")
		kit.Equal(t, floats(mustCall(t, d, source.load(t, d), mirrored, x)[0]), c.want)
	}
}

// withIf appends a node that gives y from one of two branches, which give "result".
func (m source) withIf(condition string, then, otherwise *pb.Graph) source {
	branch := func(name string, g *pb.Graph) *pb.Attribute {
		return &pb.Attribute{Name: &name, Kind: pb.Attribute_GRAPH.Enum(), G: g}
	}
	n := nodeOf("y = If " + condition)
	n.Attributes = []*pb.Attribute{branch("then_branch", then), branch("else_branch", otherwise)}
	m.Graph.Nodes = append(m.Graph.Nodes, n)
	return m
}

func TestWhatDecidesAShapeOrABranchIsRead(t *testing.T) {
	d := kit.Parallel(t, 2)
	reshaping := modelOf(20, "x float32 ?,6; shape int64 2 -> y", "y = Reshape x shape").load(t, d)
	for _, shape := range []tensor.Shape{{3, 4}, {6, 2}, {3, 4}} {
		kit.Equal(t, mustCall(t, d, reshaping, mirrored, random(0, 2, 6), kit.Must(tensor.From([]int(shape))))[0].Shape(), shape)
	}
	branching := modelOf(20, "x float32 ? -> y", "w : 2.0,", "zero : 0.0", "scaled = Mul x w", "total = ReduceSum scaled", "positive = Greater total zero").
		withIf("positive", graphOf("-> result", "result = Identity scaled"), graphOf("-> result", "result = Neg x")).load(t, d)
	for _, c := range [][2][]float32{{{-1, 2, 3}, {-2, 4, 6}}, {{1, 2, -4}, {-1, -2, 4}}} {
		kit.Equal(t, mustCall(t, d, branching, sharded, kit.Must(tensor.New(c[0])))[0], kit.Must(tensor.New(c[1])))
	}
}

func (m source) withFunction(name string, defaults []*pb.Attribute, lines ...string) source {
	m.Functions = append(m.Functions, &pb.Function{
		Domain: new("own"), Name: &name, Inputs: []string{"a"}, Outputs: []string{"b"}, Defaults: defaults, Nodes: graphOf("->", lines...).Nodes,
	})
	return m
}

func TestFunctionsTakeTheirCallersAttributes(t *testing.T) {
	d := kit.CPU(t, 0)
	m := modelOf(20, "x float32 ? -> y z", "y = own.Outer x slope=0.5", "z = own.Outer x").
		withFunction("Outer", nil, "b = own.Inner a leak=@slope").
		withFunction("Inner", []*pb.Attribute{file.Attribute("leak", 0.25)}, "b = LeakyRelu a alpha=@leak").load(t, d)
	kit.Equal(t, mustCall(t, d, m, mirrored, kit.Must(tensor.New([]float32{-4}))), []*tensor.Tensor{kit.Must(tensor.New([]float32{-2})), kit.Must(tensor.New([]float32{-1}))})
}

func TestAnOperatorSeesTheWholeBatchUnlessItSaysOtherwise(t *testing.T) {
	d, x := kit.Parallel(t, 3), kit.Must(tensor.New([]float32{1, 2, 3, 4}))
	source := modelOf(20, "x float32 ? -> y", "w : 1.0,", "a = Mul x w", "y = own.Running a _ factor=2.5")
	running := onnx.Operator{Domain: "own", Name: "Running", Compute: func(s *ops.Scope, n onnx.Node, in []ops.Handle) []ops.Handle {
		kit.Equal(t, []any{len(in), in[1].IsZero(), n.Outputs}, []any{2, true, 1})
		return []ops.Handle{ops.Scale(s, ops.CumSum(s, in[0], 0), n.Attributes["factor"].(float64))}
	}}
	m := source.load(t, d, onnx.WithOperator(running))
	kit.Equal(t, floats(mustCall(t, d, m, sharded, x)[0]), []float64{2.5, 7.5, 15, 25})
	kit.Equal(t, floats(gradients(t, d, m, sharded, x)[0]), []float64{2 * (2.5*2.5 + 7.5*7.5 + 15*15 + 25*25)})

	running.PerExample = true
	kit.Equal(t, opsOf(t, d, source.load(t, d, onnx.WithOperator(running)), ops.Inference, x)["AllGather"], 0)
	running.Compute = func(s *ops.Scope, _ onnx.Node, in []ops.Handle) []ops.Handle { return []ops.Handle{ops.Sum(s, in[0])} }
	_, err := call(t, d, source.load(t, d, onnx.WithOperator(running)), sharded, x)
	kit.Error(t, err, tensor.InvalidArgument, `node "at y"`, "PerExample")

	running.Compute = nil
	_, err = onnx.Parse(t.Context(), d, source.bytes(), onnx.WithOperator(running))
	kit.Error(t, err, tensor.InvalidArgument, `"Running"`, "Compute")
}

func TestALengthOutsideItsSequenceIsRefused(t *testing.T) {
	one, three := kit.CPU(t, 0), kit.Parallel(t, 3)
	for cell, gates := range map[string]string{"RNN": "2", "GRU": "6", "LSTM": "8"} {
		source := modelOf(20, "x float32 ?,4,3; lengths int32 ? -> y", "w ~ 1,"+gates+",3", "r ~ 1,"+gates+",2", "y = "+cell+" x w r _ lengths layout=1")
		m, x := source.load(t, three), random(0, 2, 4, 3)
		lengths := kit.Must(tensor.New([]int32{0, 4}))
		near(t, mustCall(t, three, m, sharded, x, lengths), mustCall(t, one, source.load(t, one), mirrored, x, lengths))
		for _, length := range []int32{-1, 5} {
			_, err := call(t, three, m, sharded, x, kit.Must(tensor.New([]int32{1, length})))
			kit.Error(t, err, tensor.InvalidArgument, `node "at y"`, "sequence_lens, which must be from 0 to 4")
		}
	}
	constant := modelOf(20, "x float32 4,2,3 -> y", "w ~ 1,2,3", "r ~ 1,2,2", "lengths : 1,9", "y = RNN x w r _ lengths")
	_, err := call(t, one, constant.load(t, one), mirrored, random(0, 4, 2, 3))
	kit.Error(t, err, tensor.InvalidArgument, "sequence_lens, which must be from 0 to 4, are from 1 to 9")
}

func TestBadCallsNameTheirCause(t *testing.T) {
	d := kit.Parallel(t, 2)
	m := modelOf(20, "x float32 ?,2; i int64 ? -> y z", "w ~ 3,2", "rows = Gather w i", "y = Add rows x", "z = Neg y").load(t, d)
	x, indices := random(0, 2, 2), kit.Must(tensor.From([]int{0, 3}))
	for words, inputs := range map[string][]*tensor.Tensor{
		"takes 2 inputs, not 1": {x},
		`input "x": it is float32[1,3], but the model takes float32[?,2]`: {random(0, 2, 3), indices},
		`input "i": it is float32[1], but the model takes int64[?]`:       {x, random(0, 2)},
		`node "at rows"`: {x, indices},
		`node "at y": the shapes [3,2] and [2,2] do not broadcast`: {x, kit.Must(tensor.From([]int{0, 1, 2}))},
	} {
		_, err := call(t, d, m, sharded, inputs...)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
	kit.Refused(t, d, func(s *ops.Scope) { kit.Equal(t, len(m.Call(s, ops.Handle{}, ops.Handle{})), 2) }, "the handle is zero")
	kit.Refused(t, d, func(s *ops.Scope) { (*onnx.Model)(nil).Forward(s, ops.Const(s, x)) }, "onnx.Load")
	kit.Refused(t, d, func(s *ops.Scope) {
		modelOf(20, "x float32 ?,? -> y", "y = Neg x").load(t, d).Forward(s, parallel.Pack(s, random(0, 1, 2), random(0, 1, 3)))
	}, "pad them to one length")
}

func TestAModelServesSeveralGoroutinesOnAnyDevice(t *testing.T) {
	x, plain := random(9, 3, 3, 8, 8), kit.Parallel(t, 2)
	want := mustCall(t, plain, convnet(1).load(t, plain), sharded, x)
	d := kit.Over(t, logging.New(kit.CPU(t, 0)), &kit.CopyOnly{})
	m := convnet(1).load(t, d)
	var all sync.WaitGroup
	for range 4 {
		all.Go(func() {
			if got, err := call(t, d, m, sharded, x); err != nil || !got[0].Equal(want[0]) {
				t.Errorf("got %v (%v), want %v", got, err, want)
			}
		})
	}
	all.Wait()
}

func TestFunctionsOfOurOwnAreAccurateOverTheirWholeRange(t *testing.T) {
	d := kit.CPU(t, 0)
	points := []float64{0, 1e-300, 1e-9, 0.1, 0.5, 0.999999, 1, 1.000001, 3, 50, 700, 1e15, 1e19, 1e300, math.Inf(1), math.NaN()}
	for _, p := range points {
		points = append(points, -p)
	}
	for name, f := range map[string]func(float64) float64{
		"Atan": math.Atan, "Asin": math.Asin, "Sinh": math.Sinh, "Cosh": math.Cosh, "Asinh": math.Asinh, "Acosh": math.Acosh, "Atanh": math.Atanh,
		"Acos": func(x float64) float64 { return math.Atan2(math.Sqrt((1-x)*(1+x)), x) },
	} {
		var want []float64
		for _, p := range points {
			want = append(want, f(p))
		}
		got := mustCall(t, d, modelOf(20, "x float64 ? -> y", "y = "+name+" x").load(t, d), mirrored, kit.Must(tensor.New(points)))
		if err := agree(got, []*tensor.Tensor{kit.Must(tensor.New(want))}, 1e-10, 0); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
