package function

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
)

// dropSubsumed drops each op whose result a later one gives too, as the gradient of a fused loss gives the loss. What needs
// that result then comes after the later op, which must not be among it.
func (p *program) dropSubsumed() {
	for _, later := range slices.Clone(p.nodes) {
		if later.record.Subsumes == "" {
			continue
		}
		stop := slices.Index(p.nodes, later)
		start := slices.IndexFunc(p.nodes[:stop], func(n *node) bool {
			return n.def.Name == later.record.Subsumes && slices.Equal(n.operands, later.operands[:len(n.operands)])
		})
		if start >= 0 && p.nodes[start].results[0].typ.Equal(later.results[0].typ) {
			p.subsume(start, stop)
		}
	}
}

// subsume takes the places of the earlier op and of the later one.
func (p *program) subsume(start, stop int) {
	first, later := p.nodes[start], p.nodes[stop]
	result := first.results[0]
	// The gradient of a mean takes its shape from the losses. An operand of that shape can lend it as well.
	shaped := slices.IndexFunc(first.operands, func(v *value) bool {
		cast := v.typ
		cast.DType = result.typ.DType
		return cast.Equal(result.typ)
	})
	if shaped < 0 {
		return
	}
	standIn := p.newNode("Cast", customdevice.Attrs{"dtype": result.typ.DType}, first.line, []*value{first.operands[shaped]}, result.typ)

	waiting := map[*value]bool{result: true}
	early, late := []*node{standIn}, []*node(nil)
	effectWaits := false // then so must every later one, to keep their order
	for _, n := range p.nodes[start+1 : stop+1] {
		waits := effectWaits && !n.removable()
		for i, v := range n.operands {
			if waiting[v] && !n.def.Reads(i) && v.typ.Equal(result.typ) {
				continue
			}
			waits = waits || waiting[v]
		}
		if !waits {
			early = append(early, n)
			continue
		}
		late, effectWaits = append(late, n), effectWaits || !n.removable()
		for _, v := range n.results {
			waiting[v] = true
		}
	}
	if early[len(early)-1] != later {
		return
	}
	for _, n := range early {
		for i, v := range n.operands {
			if waiting[v] {
				n.operands[i] = standIn.results[0]
			}
		}
	}
	p.nodes = slices.Concat(p.nodes[:start], early, []*node{first}, late, p.nodes[stop+1:])
	p.rewrite(func(n *node) []*value {
		if n != first {
			return nil
		}
		return later.results[:1]
	})
}
