package onnx_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/kernel"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func TestOneErrorListsAllThatIsMissing(t *testing.T) {
	source := modelOf(20, "x float32 ?; text float32 ? -> y", "a = NonZero x", "b = com.microsoft.Gelu x", "c = Relu x leak=1", "d = Cast x to=17", "yes : true").
		withIf("yes", graphOf("-> result", "result = DFT x"), graphOf("-> result", "result = Loop x"))
	source.Graph.Inputs[1].Type.Tensor.ElementType = new(int32(8))
	_, err := onnx.Parse(t.Context(), kit.CPU(t, 0), source.bytes())
	kit.Error(t, err, tensor.Unimplemented, `operator NonZero (node "at a")`, "com.microsoft.Gelu", "attribute leak of Relu", "8-bit floats", "DFT", "Loop", "strings", "WithOperator")
	for _, opset := range []int{5, 28} {
		_, err = onnx.Parse(t.Context(), kit.CPU(t, 0), modelOf(opset, "x float32 ? -> y", "y = Relu x").bytes())
		kit.Error(t, err, tensor.Unimplemented, fmt.Sprint("opset ", opset), "6 to 27")
	}
}

func TestWhatIsNoWholeModelIsNamed(t *testing.T) {
	d, whole := kit.CPU(t, 0), convnet(1).bytes()
	for length := range whole {
		_, err := onnx.Parse(t.Context(), d, whole[:length])
		kit.Error(t, err, tensor.DataLoss, "cut short")
	}
	for start, words := range map[string]string{
		kit.LFSPointer: "git lfs pull", "PK\x03\x04": "torch.onnx.export", "\x1f\x8b": "gunzip", "<!DOCTYPE html>": "no ONNX model",
	} {
		if _, err := onnx.Parse(t.Context(), d, []byte(start)); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%q gives %v", start, err)
		}
	}
	_, err := onnx.Load(t.Context(), d, t.TempDir())
	kit.Error(t, err, tensor.InvalidArgument, "no regular file")
	_, err = onnx.Load(t.Context(), d, "missing.onnx")
	kit.Error(t, err, tensor.NotFound, "missing.onnx")
	for words, lines := range map[string][]string{
		"no node before it gives": {"y = Neg a", "a = Neg x"}, "given to two values": {"y = Neg x", "y = Abs x"},
		"lacks its input B": {"y = Add x"}, `nothing gives its output "y"`: {"z = Neg x"},
	} {
		_, err := onnx.Parse(t.Context(), d, modelOf(20, "x float32 ? -> y", lines...).bytes())
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
}

func TestExternalDataComesOnlyFromInsideTheFolder(t *testing.T) {
	d, outside := kit.CPU(t, 0), t.TempDir()
	folder, weight := filepath.Join(outside, "model"), random(0, 16)
	kit.OK(t, os.MkdirAll(filepath.Join(folder, "inner"), 0o777))
	for path, data := range map[string][]byte{
		"secret": weight.Bytes(), "model/inner/w": append(make([]byte, 8), weight.Bytes()...), "model/cut": weight.Bytes()[:40],
		"model/pointer": []byte(kit.LFSPointer),
	} {
		kit.OK(t, os.WriteFile(filepath.Join(outside, path), data, 0o666))
	}
	kit.OK(t, os.Symlink("../secret", filepath.Join(folder, "link")))
	load := func(location, offset string) (*onnx.Model, error) {
		source := modelOf(20, "x float32 ? -> y", "w ~ 16", "y = Add x w")
		w := source.Graph.Initializers[0]
		w.RawData, w.DataLocation = nil, new(int32(1))
		w.ExternalData = []*pb.Entry{{Key: new("location"), Value: &location}, {Key: new("offset"), Value: &offset}}
		kit.OK(t, os.WriteFile(filepath.Join(folder, "model.onnx"), source.bytes(), 0o666))
		return onnx.Load(t.Context(), d, filepath.Join(folder, "model.onnx"))
	}
	m := kit.Must(load("inner/w", "8"))
	kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, m.Variables()[0].Read)), weight)
	kit.Destroy(t, m.Variables()...)
	for _, c := range []struct {
		location, offset string
		code             tensor.Code
		words            string
	}{
		{"../secret", "0", tensor.PermissionDenied, "inside the model's folder"},
		{filepath.Join(outside, "secret"), "0", tensor.PermissionDenied, "inside the model's folder"},
		{"link", "0", tensor.PermissionDenied, "link"},
		{"inner", "0", tensor.PermissionDenied, "regular file"},
		{"absent", "0", tensor.NotFound, "beside the model"},
		{"cut", "0", tensor.DataLoss, "cut short"},
		{"pointer", "0", tensor.DataLoss, "git lfs pull"},
		{"inner/w", "-8", tensor.DataLoss, "offset"},
	} {
		_, err := load(c.location, c.offset)
		kit.Error(t, err, c.code, `tensor "w"`, c.words)
	}
}

func TestALargeModelKeepsItsWeightsBesideIt(t *testing.T) {
	d, path, x := kit.CPU(t, 0), filepath.Join(t.TempDir(), "model.onnx"), random(9, 2, 300)
	source := modelOf(20, "x float32 ?,300 -> y", "a ~ 300,5", "b ~ 5,300", "c = MatMul x a", "y = MatMul c b")
	want := mustCall(t, d, source.load(t, d), mirrored, x)
	kit.OK(t, file.Write(path, source.Model, 1000))
	if size := kit.Must(os.Stat(path)).Size(); size > 1000 {
		t.Errorf("the file has %d bytes", size)
	}
	kit.Equal(t, mustCall(t, d, loaded(t, d, path), mirrored, x), want)
}

func TestASmallFileCannotAskForMuchOfTheLoader(t *testing.T) {
	d := kit.CPU(t, 0, cpu.WithMemoryLimit(1<<20))
	refused := func(data []byte, words string) {
		t.Helper()
		_, err := onnx.Parse(t.Context(), d, data)
		kit.Error(t, err, tensor.ResourceExhausted, words)
	}
	refused(modelOf(20, "x float32 ? -> y", "y = own.F x").withFunction("F", nil, "b = own.F a").bytes(), "calls itself")

	nested := graphOf("-> y", "y = Neg x")
	for range 40 {
		nested = modelOf(20, "-> y").withIf("yes", nested, graphOf("-> y", "y = Neg x")).Graph
	}
	refused(modelOf(20, "x float32 ? -> y", "yes : true").withIf("yes", nested, nested).bytes(), "32 deep")

	refused(bytes.Repeat([]byte{8<<3 | 2, 0}, 1<<23+1), "nodes, names and attributes")

	kit.GrowsAtMost(t, 64<<20, func() {
		m := modelOf(20, "-> y", "zero : 0", "one : 1", "many : 1000000000000", "all = Range zero many one", "y = ReduceSum all").load(t, d)
		_, err := call(t, d, m, mirrored)
		kit.Error(t, err, tensor.ResourceExhausted, "cannot allocate")
	})

	kit.SkipIfShort(t)
	doubling := modelOf(20, "x float32 ? -> y", "y = own.F30 x").withFunction("F0", nil, "b = Identity a")
	for i := range 30 {
		doubling = doubling.withFunction(fmt.Sprint("F", i+1), nil, fmt.Sprintf("c = own.F%d a", i), fmt.Sprintf("b = own.F%d c", i))
	}
	refused(doubling.bytes(), "each call of a function")
}

// Whatever a file holds, loading it and running it may fail, but only with an error that has a cause of its own.
func FuzzModel(f *testing.F) {
	f.Add(convnet(1).bytes())
	f.Add(modelOf(20, "x float32 ?,6,4,8 -> z", slices.Concat(numbers, layerNorm)...).bytes())
	f.Add(modelOf(20, "x float32 ?,6,4,8 -> z", slices.Concat(scores, []string{"inner = Softmax raw"}, mixing)...).bytes())
	f.Add(modelOf(20, "x float32 ? -> y", "yes : true").withFunction("F", nil, "b = Neg a").
		withIf("yes", graphOf("-> result", "result = own.F x"), graphOf("-> result", "result = Abs x")).bytes())
	for _, c := range batchCases {
		f.Add(modelOf(20, "x float32 1,4,6 -> y", c.lines...).bytes())
	}
	if os.Getenv("LOCKSTEP_TEST_ONNX") != "" && flag.Lookup("test.fuzz").Value.String() != "" {
		for _, c := range nodeCases(f) {
			f.Add(c.model)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		d := kit.Over(t, cpu.Devices(2, cpu.WithMemoryLimit(16<<20))...)
		m, err := onnx.Parse(t.Context(), d, data)
		if err == nil {
			defer kit.Destroy(t, m.Variables()...)
			_, err = call(t, d, m, sharded, inputsFor(m)...)
		}
		if code := tensor.CodeOf(err); code == tensor.Internal || code == tensor.Unknown {
			t.Fatal(err)
		}
	})
}

// inputsFor returns ones for the inputs that are small.
func inputsFor(m *onnx.Model) (inputs []*tensor.Tensor) {
	for _, input := range m.Inputs() {
		shape := slices.Clone(input.Shape)
		for axis, length := range shape {
			shape[axis] = max(length, -3*length)
		}
		if size, err := shape.Bytes(input.DType); err == nil && size < 1<<16 {
			x := kit.Must(tensor.Zeros(input.DType, shape...))
			kernel.FillTensor(context.Background(), x, 1)
			inputs = append(inputs, x)
		}
	}
	return inputs
}
