package remote

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// encodeGraph returns nil for a graph that is too large to send.
func encodeGraph(g *customdevice.Graph, id uint64) *protocol.Graph {
	encoded := &protocol.Graph{Id: id, Name: []byte(g.Name()), Replicas: uint32(g.Replicas()), Outputs: converted[uint64](g.Outputs())}
	for _, t := range g.Inputs() {
		encoded.Inputs = append(encoded.Inputs, encodeType(t, g.Replicas()))
	}
	for _, n := range g.Nodes() {
		encoded.Nodes = append(encoded.Nodes, &protocol.Node{Op: n.Op.Name, Attrs: encodeAttrs(n.Op.Attrs), Operands: converted[uint64](n.Operands), Line: asText(n.Line)})
	}
	if checkGraphSize(encoded) != nil || !fits(encoded) {
		return nil
	}
	return encoded
}

// graphSize counts the work and the memory of checking a graph.
func graphSize(g *protocol.Graph) int {
	size := len(g.Inputs) + len(g.Outputs)
	for _, n := range g.Nodes {
		size += 1 + len(n.GetOperands())
	}
	return size * int(g.Replicas)
}

func checkGraphSize(g *protocol.Graph) error {
	if g.GetReplicas() < 1 || g.Replicas > maxReplicas || graphSize(g) > maxGraphSize {
		return tensor.Errorf(tensor.ResourceExhausted, "a graph needs from 1 to %d replicas, and at most %d nodes and operands on all together", maxReplicas, maxGraphSize)
	}
	return nil
}

func decodeGraph(encoded *protocol.Graph, tensorOf tensorDecoder) (_ *customdevice.Graph, err error) {
	replicas := int(encoded.Replicas)
	inputs, nodes := make([]customdevice.Type, len(encoded.Inputs)), make([]customdevice.Node, len(encoded.Nodes))
	for i, t := range encoded.Inputs {
		if inputs[i], err = decodeType(t, replicas); err != nil {
			return nil, err
		}
	}
	for i, n := range encoded.Nodes {
		nodes[i] = customdevice.Node{Op: customdevice.Op{Name: n.GetOp()}, Operands: converted[customdevice.Value](n.GetOperands()), Line: n.GetLine()}
		if nodes[i].Op.Attrs, err = decodeAttrs(n.GetAttrs(), tensorOf); err != nil {
			return nil, err
		}
	}
	return customdevice.NewGraph(string(encoded.Name), replicas, inputs, nodes, converted[customdevice.Value](encoded.Outputs))
}
