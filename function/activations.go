package function

import (
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
)

// activatedNorms has a batch or group norm apply the ReLU that follows it, and its gradients that of the ReLU. They have the
// norm's result in registers anyway, so that saves a pass over memory each way. It goes by the records' names, which
// registered ops do not have.
func (p *program) activatedNorms(n *node) []*value {
	switch name := n.record.Name; {
	case n.record.BuiltIn() && catalog.EndsANorm(name):
		norm := n.operands[0].maker
		if norm == nil || norm.record.Name != "ChannelNorm" || norm.attrs.Text("activation") != "" {
			return nil
		}
		attrs := norm.attrs.Clone()
		attrs["activation"] = name
		return []*value{p.add(norm.def.Name, attrs, norm.line, n.results[0].typ, slices.Clone(norm.operands)...)}
	case name == "ChannelNormWeightGradient" || name == "ChannelNormInputGradient":
		absorbMask(n)
	}
	return nil
}

// absorbMask gives a norm's gradient op the gradient from beyond the activation, if it takes that from before.
func absorbMask(n *node) {
	mask := n.operands[0].maker
	if mask == nil || len(mask.operands) != 2 || n.attrs.Text("activation") != "" {
		return
	}
	gradient, norm := mask.operands[0], mask.operands[1].maker
	if norm == nil || norm.record.Name != "ChannelNorm" || !slices.Equal(norm.operands, n.operands[1:][:len(norm.operands)]) {
		return
	}
	if activation := norm.attrs.Text("activation"); mask.record.Name == activation+"Gradient" && gradient.typ.Equal(n.operands[0].typ) {
		n.attrs = n.attrs.Clone()
		n.attrs["activation"], n.operands[0] = activation, gradient
	}
}
