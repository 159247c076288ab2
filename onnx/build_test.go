package onnx_test

import (
	"strconv"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"math/rand/v2"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// A source is a model that a test writes.
type source struct{ *pb.Model }

// modelOf takes a signature such as "x float32 ?,3; n int64 - -> y z", where "-" is no axes, and then a line for each node or
// initializer:
//
//	y, z = Split x sizes axis=1     a node; "_" leaves an input out
//	w ~ 3,4                         an initializer of random floats
//	sizes : 1,2                     one of int64s, or of floats if there is a point; without a comma it is a scalar
func modelOf(opset int, signature string, lines ...string) source {
	return source{&pb.Model{IrVersion: new(int64(10)), Opsets: []*pb.Opset{{Version: new(int64(opset))}}, Graph: graphOf(signature, lines...)}}
}

func graphOf(signature string, lines ...string) *pb.Graph {
	g := &pb.Graph{Name: new("test")}
	inputs, outputs, _ := strings.Cut(signature, "->")
	for input := range strings.SplitSeq(inputs, ";") {
		if words := strings.Fields(input); len(words) > 0 {
			d := file.Declared{Name: words[0], Shape: intsOf(strings.NewReplacer("?", "-1", "-", "").Replace(words[2]))}
			if err := d.DType.UnmarshalText([]byte(words[1])); err != nil {
				panic(err)
			}
			g.Inputs = append(g.Inputs, d.Info())
		}
	}
	for name := range strings.FieldsSeq(outputs) {
		g.Outputs = append(g.Outputs, &pb.ValueInfo{Name: &name})
	}
	for i, line := range lines {
		switch words := strings.Fields(line); words[1] {
		case "~":
			g.Initializers = append(g.Initializers, file.Encode(words[0], random(uint64(i), intsOf(words[2])...)))
		case ":":
			g.Initializers = append(g.Initializers, file.Encode(words[0], literal(words[2])))
		default:
			g.Nodes = append(g.Nodes, nodeOf(line))
		}
	}
	return g
}

func nodeOf(line string) *pb.Node {
	outputs, rest, _ := strings.Cut(line, " = ")
	words := strings.Fields(rest)
	n := &pb.Node{Outputs: strings.Split(outputs, ", "), OpType: &words[0]}
	n.Name = new("at " + n.Outputs[0])
	if dot := strings.LastIndex(words[0], "."); dot >= 0 {
		n.Domain, n.OpType = new(words[0][:dot]), new(words[0][dot+1:])
	}
	for _, word := range words[1:] {
		name, text, isAttribute := strings.Cut(word, "=")
		switch {
		case !isAttribute:
			n.Inputs = append(n.Inputs, strings.Trim(word, "_"))
		case strings.HasPrefix(text, "@"):
			n.Attributes = append(n.Attributes, &pb.Attribute{Name: &name, Reference: new(text[1:])})
		case name == "value":
			n.Attributes = append(n.Attributes, &pb.Attribute{Name: &name, Kind: pb.Attribute_TENSOR.Enum(), T: file.Encode("", literal(text))})
		default:
			n.Attributes = append(n.Attributes, file.Attribute(name, attributeOf(text)))
		}
	}
	return n
}

func attributeOf(text string) any {
	if i, err := strconv.Atoi(text); err == nil {
		return i
	}
	if f, err := strconv.ParseFloat(text, 64); err == nil {
		return f
	}
	if strings.Trim(text, "-0123456789,") == "" {
		return intsOf(text)
	}
	return text
}

func intsOf(text string) []int {
	ints := []int{}
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		ints = append(ints, kit.Must(strconv.Atoi(word)))
	}
	return ints
}

func literal(text string) *tensor.Tensor {
	var t *tensor.Tensor
	switch {
	case text == "true":
		return tensor.Scalar(true)
	case strings.ContainsAny(text, ".fe"):
		var values []float32
		for word := range strings.SplitSeq(strings.TrimSuffix(text, ","), ",") {
			values = append(values, float32(kit.Must(strconv.ParseFloat(word, 32))))
		}
		t = kit.Must(tensor.New(values))
	default:
		t = kit.Must(tensor.From(intsOf(text)))
	}
	if strings.Contains(text, ",") {
		return t
	}
	return kit.Must(tensor.WrapBytes(t.DType(), nil, t.Bytes()))
}

func random(seed uint64, shape ...int) *tensor.Tensor {
	rng := rand.New(rand.NewPCG(seed, 1))
	t := kit.Must(tensor.Zeros(tensor.Float32, shape...))
	for values, i := kit.Must(tensor.View[float32](t)), 0; i < len(values); i++ {
		values[i] = 2*rng.Float32() - 1
	}
	return t
}

func (m source) bytes() []byte { return kit.Must(proto.Marshal(m.Model)) }

func (m source) load(t testing.TB, d customdevice.Device, options ...onnx.Option) *onnx.Model {
	t.Helper()
	loaded, err := onnx.Parse(t.Context(), d, m.bytes(), options...)
	kit.OK(t, err)
	t.Cleanup(func() { kit.Destroy(t, loaded.Variables()...) })
	return loaded
}
