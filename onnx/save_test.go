package onnx_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

func loaded(t *testing.T, d customdevice.Device, path string) *onnx.Model {
	t.Helper()
	m, err := onnx.Load(t.Context(), d, path)
	kit.OK(t, err)
	t.Cleanup(func() { kit.Destroy(t, m.Variables()...) })
	return m
}

// checkWritten sees that a file gives the wanted outputs. If LOCKSTEP_TEST_WRITTEN names a folder, it leaves the file there
// with those values, for bench/agree_onnx.py to try in other runtimes.
func checkWritten(t *testing.T, path string, inputs, want []*tensor.Tensor) {
	t.Helper()
	d := kit.Parallel(t, 2)
	m := loaded(t, d, path)
	near(t, mustCall(t, d, m, sharded, inputs...), want)
	folder := os.Getenv("LOCKSTEP_TEST_WRITTEN")
	if folder == "" {
		return
	}
	values := map[string]*tensor.Tensor{}
	for i, v := range slices.Concat(m.Inputs(), m.Outputs()) {
		values[v.Name] = slices.Concat(inputs, want)[i]
	}
	name := filepath.Join(folder, strings.ReplaceAll(t.Name(), "/", " "))
	kit.OK(t, os.WriteFile(name+".onnx", kit.Must(os.ReadFile(path)), 0o666))
	kit.OK(t, os.WriteFile(name+".safetensors", kit.Safetensors(values), 0o666))
}

// giving declares the only output, as ONNX's checker demands.
func (m source) giving(shape ...int) source {
	m.Graph.Outputs[0] = file.Declared{Name: m.Graph.Outputs[0].GetName(), DType: tensor.Float32, Shape: shape}.Info()
	return m
}

func TestSaveWritesTheTrainedWeightsForInference(t *testing.T) {
	d, x, path := kit.Parallel(t, 3), random(9, 5, 3, 8, 8), filepath.Join(t.TempDir(), "trained.onnx")
	source := convnet(1)
	more := graphOf("->", "half = Constant value=0.5", "yes = Constant value=true", "z = Dropout y half yes")
	source.Graph.Nodes, source.Graph.Outputs = append(source.Graph.Nodes, more.Nodes...), graphOf("-> z").Outputs
	description := protowire.AppendString(protowire.AppendTag(nil, 6, protowire.BytesType), "a field that we do not read")
	source.ProtoReflect().SetUnknown(description)
	m := source.giving(-1, 8).load(t, d)
	before := mustCall(t, d, m, sharded, x)
	_, err := train.Fit(t.Context(), train.Job{
		Data: kit.Must(dataset.NewTable([]any{x}, 5)), Optimizer: kit.Must(train.NewSGD(t.Context(), m.Variables())), Schedule: train.Constant(0.01), Steps: 2,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle { return m.Forward(s, in[0]) },
	})
	kit.OK(t, err)
	want := mustCall(t, d, m, sharded, x)
	if agree(want, before, 1e-3, 1e-3) == nil {
		t.Fatal("training has changed nothing")
	}
	kit.OK(t, m.Save(t.Context(), path))
	checkWritten(t, path, []*tensor.Tensor{x}, want)
	again := loaded(t, d, path)
	kit.Equal(t, trainable(again), trainable(m))
	counts := opsOf(t, d, again, ops.Training, x)
	kit.Equal(t, []any{counts["RandomUniform"], counts["ChannelNorm"], bytes.Contains(kit.Must(os.ReadFile(path)), description)}, []any{0, 0, true})

	kit.Error(t, source.load(t, d, onnx.WithoutTraining()).Save(t.Context(), path), tensor.FailedPrecondition, "WithoutTraining")
}

func TestAModelThatIsWrittenAnewTakesNoBadLengthForTheWholeSequence(t *testing.T) {
	d, path := kit.CPU(t, 0), filepath.Join(t.TempDir(), "model.onnx")
	m := modelOf(20, "x float32 2,4,3; lengths int32 2 -> y", "w ~ 1,2,3", "r ~ 1,2,2", "shape : 2,-1",
		"all = RNN x w r _ lengths layout=1", "y = Reshape all shape").load(t, d)
	kit.OK(t, m.Save(t.Context(), path))
	kit.Equal(t, producerOf(path), "lockstep")
	again, x := loaded(t, d, path), random(0, 2, 4, 3)
	lengths := func(second int32) *tensor.Tensor { return kit.Must(tensor.New([]int32{4, second})) }
	near(t, mustCall(t, d, again, mirrored, x, lengths(-1)), mustCall(t, d, m, mirrored, x, lengths(0)))
	_, err := call(t, d, again, mirrored, x, lengths(5))
	kit.Error(t, err, tensor.InvalidArgument, "index 5")
}

func TestSaveFreesAFixedBatchWhereItCan(t *testing.T) {
	for _, c := range []struct {
		name, producer string
		batch          int
		lines          []string
	}{
		{"in the declarations", "", -1, []string{"flat = Flatten x", "y = MatMul flat w"}},
		{"in a shape", "lockstep", -1, []string{"shape : 2,-1", "flat = Reshape x shape", "y = MatMul flat w"}},
		{"in a constant", "lockstep", -1, []string{"flat = Flatten x", "z = MatMul flat w", "both = Constant value=1.0,2.0,1.0,2.0", "shape : 2,2", "c = Reshape both shape", "y = Add z c"}},
		{"in what it means", "", 2, []string{"flat = Flatten x", "z = MatMul flat w", "y = Softmax z axis=0"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			d, path := kit.CPU(t, 0), filepath.Join(t.TempDir(), "model.onnx")
			m := modelOf(20, "x float32 2,4,6 -> y", append(c.lines, "w ~ 24,2")...).giving(2, 2).load(t, d)
			kit.OK(t, m.Save(t.Context(), path))
			again := loaded(t, d, path)
			kit.Equal(t, []any{again.Inputs()[0].Shape[0], again.Outputs()[0].Shape[0], producerOf(path)}, []any{c.batch, c.batch, c.producer})
			x := []*tensor.Tensor{random(9, max(c.batch, -5*c.batch), 4, 6)}
			checkWritten(t, path, x, mustCall(t, d, m, mirrored, x...))
		})
	}
}

func producerOf(path string) string {
	source := kit.Must(file.Open(path, true))
	defer source.Close()
	return source.GetProducerName()
}
