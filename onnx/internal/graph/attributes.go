package graph

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/onnx/internal/pb"
)

// resolved replaces each reference with the caller's attribute, and leaves it out if there is none.
func (f *frame) resolved(attributes []*pb.Attribute) (all []*pb.Attribute) {
	for _, a := range attributes {
		if a.GetReference() == "" {
			all = append(all, a)
		} else if v := f.arguments[a.GetReference()]; v != nil {
			all = append(all, &pb.Attribute{Name: a.Name, Kind: v.Kind, F: v.F, I: v.I, S: v.S, T: v.T, G: v.G, Floats: v.Floats, Ints: v.Ints, Strings: v.Strings})
		}
	}
	return all
}

// readAttributes also looks into the graphs of a node that is not supported, so that one error lists everything.
func (b *builder) readAttributes(n *node, attributes []*pb.Attribute, f *frame, supported bool) {
	n.attributes = operator.Attributes{}
	branches := map[string]*block{}
	for _, a := range attributes {
		name, value := a.GetName(), b.valueOf(a)
		b.nodes += (len(a.Ints) + len(a.Floats) + len(a.Strings) + len(a.S)) / 1024
		isBranch := a.G != nil && n.is("If")
		if a.G != nil {
			branches[name] = b.branch(a.G, f)
			array.Require(!isBranch || len(a.G.Inputs) == 0, "a branch of %s has inputs; export the model again", n.label)
		}
		if supported && (value == nil && !isBranch || !n.registered && !n.operator.Understands(name)) {
			b.unsupported.add(fmt.Sprintf("attribute %s of %s", plaintext.Of(name), plaintext.Of(n.op)), n.label)
		}
		if number, ok := value.(int); ok && supported && !n.registered && (name == "to" || name == "dtype") {
			b.unsupported.checkElements(int64(number), n.label)
		}
		if value != nil {
			n.attributes[name] = value
		}
	}
	if branches["then_branch"] != nil && branches["else_branch"] != nil {
		n.branches = []*block{branches["then_branch"], branches["else_branch"]}
	}
}

func (b *builder) branch(message *pb.Graph, f *frame) *block {
	if f.depth == file.MaxNesting {
		array.Check(file.ErrNesting)
	}
	b.nodes += len(message.Initializers) + len(message.Inputs) + len(message.Outputs)
	inner := *f
	inner.names, inner.outer, inner.depth = map[string]*edge{}, f, f.depth+1
	return b.graph(message, &inner)
}

// valueOf returns nil for a kind of attribute that no operator takes.
func (b *builder) valueOf(a *pb.Attribute) any {
	switch a.GetKind() {
	case pb.Attribute_INT:
		return int(a.GetI())
	case pb.Attribute_FLOAT:
		return float64(a.GetF())
	case pb.Attribute_STRING:
		return string(a.S)
	case pb.Attribute_INTS:
		return converted(a.Ints, func(i int64) int { return int(i) })
	case pb.Attribute_FLOATS:
		return converted(a.Floats, func(f float32) float64 { return float64(f) })
	case pb.Attribute_STRINGS:
		return converted(a.Strings, func(s []byte) string { return string(s) })
	case pb.Attribute_TENSOR:
		if a.T != nil {
			return b.decode(a.T)
		}
	}
	return nil
}

func converted[From, To any](values []From, convert func(From) To) []To {
	all := make([]To, len(values))
	for i, value := range values {
		all[i] = convert(value)
	}
	return all
}
