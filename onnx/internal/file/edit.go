package file

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// ForInference returns a copy of a model with the given values for its weights, and no node in training mode.
func ForInference(model *pb.Model, values map[string]*tensor.Tensor) *pb.Model {
	model = proto.CloneOf(model)
	fill := func(name string, t *pb.Tensor) {
		if value := values[name]; value != nil && t != nil {
			t.RawData = value.Bytes()
		}
	}
	for _, t := range model.Graph.Initializers {
		fill(t.GetName(), t)
	}
	for _, node := range model.Graph.Nodes {
		if node.GetOpType() == "Constant" && len(node.Outputs) == 1 && len(node.Attributes) == 1 {
			fill(node.Outputs[0], node.Attributes[0].T)
		}
	}
	endTraining(model)
	used := usedNames(model) // runtimes warn of the flags that are left over
	model.Graph.Nodes = slices.DeleteFunc(model.Graph.Nodes, func(node *pb.Node) bool { return node.GetOpType() == "Constant" && !used[cmp.Or(node.Outputs...)] })
	return model
}

// usedNames returns all that a node takes, or that a graph or a function gives.
func usedNames(model *pb.Model) map[string]bool {
	used := map[string]bool{}
	useOutputs := func(g *pb.Graph) {
		for _, info := range g.GetOutputs() {
			used[info.GetName()] = true
		}
	}
	useOutputs(model.Graph)
	for _, function := range model.Functions {
		for _, name := range function.Outputs {
			used[name] = true
		}
	}
	Nodes(model, func(node *pb.Node) {
		for _, name := range node.Inputs {
			used[name] = name != ""
		}
		for _, attribute := range node.Attributes {
			useOutputs(attribute.G)
		}
	})
	return used
}

// endTraining leaves alone a batch norm whose statistics are used, and a dropout whose mode is an input of the model.
func endTraining(model *pb.Model) {
	used, given := usedNames(model), map[string]bool{}
	for _, info := range model.Graph.Inputs {
		given[info.GetName()] = true
	}
	for _, t := range model.Graph.Initializers {
		delete(given, t.GetName())
	}
	isTest := slices.ContainsFunc(model.Opsets, func(o *pb.Opset) bool { return o.GetDomain() == "" && o.GetVersion() < 7 })
	Nodes(model, func(node *pb.Node) {
		switch op := node.GetOpType(); {
		case node.GetDomain() != "" && node.GetDomain() != "ai.onnx" || len(node.Outputs) == 0:
			return
		case op == "BatchNormalization" && !slices.ContainsFunc(node.Outputs[1:], func(name string) bool { return used[name] }):
			node.Outputs = node.Outputs[:1]
		case op == "Dropout" && (len(node.Inputs) < 3 || !given[node.Inputs[2]]):
			node.Inputs = node.Inputs[:min(len(node.Inputs), 2)]
		default:
			return
		}
		node.Attributes = slices.DeleteFunc(node.Attributes, func(a *pb.Attribute) bool { return a.GetName() == "training_mode" || a.GetName() == "is_test" })
		if isTest {
			node.Attributes = append(node.Attributes, Attribute("is_test", 1))
		}
	})
}

// FreeBatch gives a model other declarations, and drops those of its inner values, which have the old size in them.
func FreeBatch(model *pb.Model, inputs, outputs []Declared) {
	g := model.Graph
	for _, d := range slices.Concat(inputs, outputs) {
		for _, info := range slices.Concat(g.Inputs, g.Outputs) {
			if info.GetName() == d.Name {
				info.Type = d.Info().Type
			}
		}
	}
	// Those of the initializers hold the exporter's notes.
	g.ValueInfos = slices.DeleteFunc(g.ValueInfos, func(info *pb.ValueInfo) bool {
		return !slices.ContainsFunc(g.Initializers, func(t *pb.Tensor) bool { return t.GetName() == info.GetName() })
	})
}

// Attribute returns one that holds a bool, an int, a float64, a string, or a slice of ints.
func Attribute(name string, value any) *pb.Attribute {
	a := &pb.Attribute{Name: &name}
	switch value := value.(type) {
	case bool:
		a.Kind, a.I = pb.Attribute_INT.Enum(), new(int64)
		if value {
			*a.I = 1
		}
	case int:
		a.Kind, a.I = pb.Attribute_INT.Enum(), new(int64(value))
	case float64:
		a.Kind, a.F = pb.Attribute_FLOAT.Enum(), new(float32(value))
	case string:
		a.Kind, a.S = pb.Attribute_STRING.Enum(), []byte(value)
	case []int:
		a.Kind = pb.Attribute_INTS.Enum()
		for _, i := range value {
			a.Ints = append(a.Ints, int64(i))
		}
	}
	return a
}
