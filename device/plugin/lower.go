package plugin

import (
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// A layout is a graph as a plug-in sees it. A view is the value that it shows, and the constants follow the graph's own inputs.
type layout struct {
	inputs    []customdevice.Type
	constants []*tensor.Tensor
	nodes     []int               // those that compute, among the graph's
	numbers   []int32             // the plug-in's, by the graph's value
	outputs   []int32             // those that the plug-in makes
	results   []customdevice.Type // theirs
}

func layOut(g *customdevice.Graph) layout {
	l := layout{inputs: slices.Clone(g.Inputs())}
	for i := range l.inputs {
		l.numbers = append(l.numbers, int32(i))
	}
	for _, n := range g.Nodes() {
		if n.Op.Name == customdevice.OpConst {
			l.inputs = append(l.inputs, n.Op.Results[0])
		}
	}
	types := slices.Clone(l.inputs) // by the plug-in's number
	for i, n := range g.Nodes() {
		def, _ := customdevice.LookupOp(n.Op.Name) // NewGraph has found it
		switch {
		case def.View:
			l.numbers = append(l.numbers, l.numbers[n.Operands[0]])
		case n.Op.Name == customdevice.OpConst:
			l.numbers = append(l.numbers, int32(len(g.Inputs())+len(l.constants)))
			l.constants = append(l.constants, n.Op.Attrs.Tensor("value"))
		default:
			l.nodes = append(l.nodes, i)
			for _, t := range n.Op.Results {
				l.numbers = append(l.numbers, int32(len(types)))
				types = append(types, t)
			}
		}
	}
	for _, number := range l.numbersOf(g.Outputs()) {
		if int(number) >= len(l.inputs) && !slices.Contains(l.outputs, number) {
			l.outputs = append(l.outputs, number)
			l.results = append(l.results, types[number])
		}
	}
	return l
}

func (l *layout) numbersOf(values []customdevice.Value) []int32 {
	numbers := make([]int32, len(values))
	for i, v := range values {
		numbers[i] = l.numbers[v]
	}
	return numbers
}

// graph reports false if an attribute is of a kind that the interface does not carry.
func (a *arguments) graph(g *customdevice.Graph, l *layout) (_ *graph, ok bool) {
	var nodes []*node
	for _, index := range l.nodes {
		n := &g.Nodes()[index]
		attrs, ok := a.attrs(n.Op.Attrs)
		if !ok {
			return nil, false
		}
		var operands []*value
		for _, v := range n.Operands {
			operands = append(operands, a.value(g.Type(v), 0))
		}
		nodes = append(nodes, pinned(a, &node{
			op:       a.op(n.Op.Name, attrs, operands, a.values(n.Op.Results)),
			operands: pinned(a, unsafe.SliceData(l.numbersOf(n.Operands))),
			results:  pinned(a, unsafe.SliceData(l.numbersOf(n.Results))),
		}))
	}
	return pinned(a, &graph{
		size: uint64(unsafe.Sizeof(graph{})), name: pinned(a, dynlib.CString(g.Name())),
		inputs: pinned(a, unsafe.SliceData(a.values(l.inputs))), inputCount: int32(len(l.inputs)),
		nodes: pinned(a, unsafe.SliceData(nodes)), nodeCount: int32(len(nodes)),
		outputs: pinned(a, unsafe.SliceData(l.outputs)), outputCount: int32(len(l.outputs)),
	}), true
}
