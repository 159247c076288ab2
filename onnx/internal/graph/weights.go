package graph

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// unmerge undoes what PyTorch's exporter does to parameters that happen to be equal, as all of a fresh model's norms are:
// it keeps one, and makes the others an Identity of it. Training would tie them.
func unmerge(model *file.Source) {
	if !isFromPyTorch(model.Model) {
		return
	}
	g, initializers := model.Graph, map[string]*pb.Tensor{}
	for _, t := range g.Initializers {
		initializers[t.GetName()] = t
	}
	room := tensorfile.DefaultLimit() / 2
	g.Nodes = slices.DeleteFunc(g.Nodes, func(n *pb.Node) bool {
		if n.GetOpType() != "Identity" || n.GetDomain() != "" || len(n.Inputs) != 1 || len(n.Outputs) != 1 {
			return false
		}
		t := initializers[n.Inputs[0]]
		if t == nil || t.RawData == nil && model.Deferred[t] == nil || int64(len(t.RawData)) > room {
			return false
		}
		room -= int64(len(t.RawData))
		own := &pb.Tensor{Name: &n.Outputs[0], Dims: t.Dims, DataType: t.DataType, RawData: slices.Clone(t.RawData)}
		g.Initializers = append(g.Initializers, own)
		if d := model.Deferred[t]; d != nil {
			model.Deferred[own] = d
		}
		return true
	})
}

// maxSetting is the most elements of a float that is taken for a setting.
const maxSetting = 64

// weights returns the leaves that are to be variables: floats whose elements are computed with, and are no settings.
func (g *Graph) weights() (weights []*edge) {
	computed := map[*edge]bool{}
	for _, e := range g.outputs {
		computed[e] = true
	}
	var nodes []*node
	g.each(func(n *node) { nodes = append(nodes, n) })
	for _, n := range slices.Backward(nodes) {
		live := slices.ContainsFunc(n.outputs, func(e *edge) bool { return computed[e] })
		for _, branch := range n.branches {
			for _, e := range branch.outputs {
				computed[e] = computed[e] || live
			}
		}
		for i, e := range n.inputs {
			switch role := n.role(i); {
			case e == nil:
			case role == operator.Computed:
				computed[e] = computed[e] || live
			case role == operator.Setting || role == operator.Read && e.constant.Len() <= maxSetting:
				e.setting = true
			}
		}
	}
	isFloat := func(e *edge) bool {
		return e.stored != nil && computed[e] && !e.setting && (e.deferred != nil || e.constant.DType().IsFloat())
	}
	// Some exporters write no initializers, and hold all weights in Constant nodes.
	inConstants := !slices.ContainsFunc(g.leaves, func(e *edge) bool { return isFloat(e) && e.initializer })
	for _, e := range g.leaves {
		if isFloat(e) && (e.initializer || inConstants && e.constant.Len() > 1) {
			weights = append(weights, e)
		}
	}
	return weights
}

func (n *node) role(input int) operator.Role {
	if e := n.inputs[input]; n.is("Pow") && input == 1 && e.isConstant() && e.constant.Rank() == 0 {
		return operator.Setting
	}
	return n.operator.Role(input)
}

func (g *Graph) makeWeights(ctx context.Context, device customdevice.Device, model *pb.Model, trained func(string) bool) error {
	notes, loader := exporterNotes(model.Graph), loader{device: device}
	defer loader.collect()
	for _, e := range g.weights() {
		first, finite, err := loader.firstValue(ctx, e)
		if err != nil {
			return err
		}
		isParameter := notes.isParameter(e) && finite
		trains := isParameter && !e.statistic
		if trained != nil && !e.statistic {
			trains = trained(e.name)
		}
		if !trains && !isParameter && !e.statistic { // as a constant, it can be folded, and seen to be alike for all examples
			continue
		}
		if err := g.makeVariable(ctx, device, e, first, trains); err != nil {
			return err
		}
		file.Strip(e.stored)
	}
	return loader.readConstants(ctx, g.leaves)
}

// makeFrozenWeights keeps the large floats on the device, where all traces and eager runs share them.
func (g *Graph) makeFrozenWeights(ctx context.Context, device customdevice.Device) error {
	taken := map[string]bool{}
	for _, e := range g.leaves {
		if e.uses == 0 || !e.constant.DType().IsFloat() {
			continue
		}
		e.constant = e.constant.Compacted() // a mask for a fixed batch may then serve any
		if isSmall(e.constant) {
			continue
		}
		for e.name == "" || taken[e.name] { // as after inlining
			e.name = fmt.Sprint(e.name, "#", len(taken))
		}
		taken[e.name] = true
		if err := g.makeVariable(ctx, device, e, e.inMemory(), false); err != nil {
			return err
		}
	}
	return nil
}

// isSmall is true of biases and the like, which cost less as constants of a trace than as variables that each call reads.
func isSmall(a array.Array) bool {
	const longestBias = 4096
	return a.Stored().Len() <= maxSetting || a.Rank() == 1 && a.Len() <= longestBias
}

func (g *Graph) makeVariable(ctx context.Context, device customdevice.Device, e *edge, first any, trains bool) (err error) {
	var options []variable.Option
	if !trains {
		options = append(options, variable.WithoutTraining())
	}
	e.variable, err = variable.New(ctx, device, e.name, first, options...)
	if err != nil {
		return err
	}
	e.constant, e.deferred = e.constant.StoredIn(ops.Handle{}), nil
	g.Variables = append(g.Variables, e.variable)
	return nil
}

// notes are what torch.export says of each value. Its exporter writes buffers and plain numbers as initializers too.
type notes struct {
	byValue    map[string]map[string]string
	parameters map[string]bool
}

var parameterLine = regexp.MustCompile(`PARAMETER target='([^']*)'`)

func exporterNotes(g *pb.Graph) (n notes) {
	for _, entry := range g.Metadata {
		if entry.GetKey() != "pkg.torch.export.ExportedProgram.graph_signature" {
			continue
		}
		n = notes{map[string]map[string]string{}, map[string]bool{}}
		for _, found := range parameterLine.FindAllStringSubmatch(entry.GetValue(), -1) {
			n.parameters[found[1]] = true
		}
	}
	for i := 0; n.byValue != nil && i < len(g.ValueInfos); i++ {
		entries := map[string]string{}
		for _, entry := range g.ValueInfos[i].Metadata {
			entries[entry.GetKey()] = entry.GetValue()
		}
		n.byValue[g.ValueInfos[i].GetName()] = entries
	}
	return n
}

// isParameter is true unless the exporter says otherwise.
func (n notes) isParameter(e *edge) bool {
	entries := n.byValue[e.name]
	kind, sources := entries["pkg.torch.export.graph_signature.InputSpec.kind"], entries["pkg.onnxscript.optimizer.folded_from"]
	switch {
	case n.byValue == nil || n.parameters[e.name]:
		return true
	case kind != "":
		return kind == "PARAMETER"
	case sources != "": // such as a transposed weight
		return slices.ContainsFunc(strings.Split(sources, "'"), func(name string) bool { return n.parameters[name] })
	}
	return e.constant.Len() > 1
}
