package wire

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// EncodeGraph returns nil for a graph that is too large to send.
func EncodeGraph(g *customdevice.Graph, id uint64) *protocol.Graph {
	encoded := &protocol.Graph{Id: id, Name: []byte(g.Name()), Replicas: uint32(g.Replicas()), Outputs: converted[uint64](g.Outputs())}
	for _, t := range g.Inputs() {
		encoded.Inputs = append(encoded.Inputs, EncodeType(t, g.Replicas()))
	}
	for _, n := range g.Nodes() {
		encoded.Nodes = append(encoded.Nodes, &protocol.Node{Op: n.Op.Name, Attrs: EncodeAttrs(n.Op.Attrs), Operands: converted[uint64](n.Operands), Line: Text(n.Line)})
	}
	if CheckGraphSize(encoded) != nil || !Fits(encoded) {
		return nil
	}
	return encoded
}

// GraphSize counts the work and the memory of checking a graph.
func GraphSize(g *protocol.Graph) int {
	size := len(g.Inputs) + len(g.Outputs)
	for _, n := range g.Nodes {
		size += 1 + len(n.GetOperands())
	}
	return size * int(g.Replicas)
}

// CheckGraphSize refuses a graph that would take too long to check.
func CheckGraphSize(g *protocol.Graph) error {
	if g.GetReplicas() < 1 || g.Replicas > MaxReplicas || GraphSize(g) > maxGraphSize {
		return tensor.Errorf(tensor.ResourceExhausted, "a graph needs from 1 to %d replicas, and at most %d nodes and operands on all together", MaxReplicas, maxGraphSize)
	}
	return nil
}

// DecodeGraph takes a graph that has passed [CheckGraphSize].
func DecodeGraph(encoded *protocol.Graph, tensorOf TensorDecoder) (_ *customdevice.Graph, err error) {
	replicas := int(encoded.Replicas)
	inputs, nodes := make([]customdevice.Type, len(encoded.Inputs)), make([]customdevice.Node, len(encoded.Nodes))
	for i, t := range encoded.Inputs {
		inputs[i], err = DecodeType(t, replicas)
		if err != nil {
			return nil, err
		}
	}
	for i, n := range encoded.Nodes {
		nodes[i] = customdevice.Node{Op: customdevice.Op{Name: n.GetOp()}, Operands: converted[customdevice.Value](n.GetOperands()), Line: n.GetLine()}
		nodes[i].Op.Attrs, err = DecodeAttrs(n.GetAttrs(), tensorOf)
		if err != nil {
			return nil, err
		}
	}
	return customdevice.NewGraph(string(encoded.Name), replicas, inputs, nodes, converted[customdevice.Value](encoded.Outputs))
}
