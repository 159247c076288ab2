package cpu

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
)

// A lineup says who runs a program.
type lineup struct {
	replicas []int // each member's, among those of the graph
	complete bool  // no other replica takes part in the collectives, and nobody watches those
}

// A lowering turns the nodes of a graph into instructions.
type lowering struct {
	*program
	lineup
	graph     *customdevice.Graph
	slots     [][]slot          // by value: one for each member, or one for all
	oldValues map[string][]slot // by variable: what has been read of it, and not yet replaced
}

// lower returns nil if an op has no kernel.
func lower(g *customdevice.Graph, members lineup) *program {
	l := lowering{program: &program{members: len(members.replicas)}, lineup: members, graph: g, oldValues: map[string][]slot{}}
	for i := range g.Inputs() {
		for _, v := range l.define(customdevice.Value(i)) {
			l.under(v).operand = i
		}
	}
	for i, n := range g.Nodes() {
		def, err := customdevice.LookupOp(n.Op.Name)
		if err != nil || def.Kernel == nil && !def.View {
			return nil
		}
		l.lowerNode(i, &n, def)
	}
	l.results = make([][]slot, l.members)
	for member := range l.results {
		for _, v := range g.Outputs() {
			result := l.slotOf(v, member)
			l.results[member] = append(l.results[member], result)
			l.under(result).output, l.under(result).returned = true, true
		}
	}
	return l.program
}

// holders returns the members that have a slot of their own for a value.
func (l *lowering) holders(v customdevice.Value) []int {
	if l.isShared(v) {
		return []int{everyone}
	}
	return l.each()
}

func (l *lowering) isShared(v customdevice.Value) bool {
	return l.members == 1 || l.graph.Type(v).Kind == customdevice.Mirrored
}

func (l *lowering) each() []int {
	members := make([]int, l.members)
	for i := range members {
		members[i] = i
	}
	return members
}

func (l *lowering) typeOf(v customdevice.Value, member int) customdevice.Type {
	replica := l.replicas[max(member, 0)]
	return l.graph.Type(v).Part(replica, replica+1)
}

// slotOf returns a member's slot for a value. For everyone it is the first member's.
func (l *lowering) slotOf(v customdevice.Value, member int) slot {
	return l.slots[v][min(max(member, 0), len(l.slots[v])-1)]
}

// define gives the next value its storages.
func (l *lowering) define(v customdevice.Value) (slots []slot) {
	for _, member := range l.holders(v) {
		slots = append(slots, l.newStorage(l.typeOf(v, member), member))
	}
	l.slots = append(l.slots, slots)
	return slots
}

func (l *lowering) lowerNode(index int, n *customdevice.Node, def *customdevice.OpDef) {
	record := catalog.Of(def.Name)
	switch {
	case def.View:
		l.defineView(n.Results[0], n.Operands[0])
		l.idle = append(l.idle, index)
	case def.Name == customdevice.OpConst:
		l.under(l.define(n.Results[0])[0]).constant = catalog.LiteralTensor(ir.Attrs(n.Op.Attrs))
		l.idle = append(l.idle, index)
	default:
		for _, v := range n.Results {
			l.define(v)
		}
		l.addInstructions(instruction{nodes: []int{index}, record: record, kernel: def.Kernel, attrs: n.Op.Attrs}, n, def)
	}
	if record.Effect == catalog.Notice {
		l.noteVariable(n, record)
	}
}

// noteVariable takes an op that reads a variable, assigns it, or does both.
func (l *lowering) noteVariable(n *customdevice.Node, record *catalog.Op) {
	name := n.Op.Attrs.Text("name")
	if !record.Assigns || !record.View {
		l.oldValues[name] = append(l.oldValues[name], l.slots[n.Operands[0]]...)
	}
	if !record.Assigns {
		return
	}
	for _, v := range l.slots[n.Results[0]] {
		l.under(v).assigned = true
	}
	for _, v := range l.oldValues[name] {
		l.under(v).retires = true
	}
	delete(l.oldValues, name)
}

func (l *lowering) defineView(v, of customdevice.Value) {
	var slots []slot
	for _, member := range l.holders(v) {
		slots = append(slots, l.newSlot(l.typeOf(v, member), l.storageOf[l.slotOf(of, member)]))
	}
	l.slots = append(l.slots, slots)
}

// addInstructions adds one for all members, or one for each.
func (l *lowering) addInstructions(common instruction, n *customdevice.Node, def *customdevice.OpDef) {
	// What a registered op does is not known, so each member runs it, as it would alone.
	common.waits = l.members > 1 && (def.Collective || !common.record.BuiltIn())
	deciding := n.Results
	if len(deciding) == 0 {
		deciding = n.Operands
	}
	switch allShared := !slices.ContainsFunc(deciding, func(v customdevice.Value) bool { return !l.isShared(v) }); {
	case common.waits && l.complete && common.record.Combines != nil:
		l.addSums(common, n)
	case allShared && !common.waits:
		l.addInstruction(common, n, def, everyone)
	default:
		for member := range l.members {
			l.addInstruction(common, n, def, member)
		}
	}
}

func (l *lowering) addInstruction(in instruction, n *customdevice.Node, def *customdevice.OpDef, member int) {
	in.member, in.nodes = member, slices.Clone(in.nodes)
	for i, v := range n.Operands {
		in.in = append(in.in, l.slotOf(v, member))
		if def.Reads(i) {
			l.read(&in, in.in[i])
		}
	}
	for _, v := range n.Results {
		result := l.slotOf(v, member)
		if member > 0 && l.isShared(v) { // all keep the first member's
			result = l.newStorage(l.types[result], member)
		}
		in.out, in.writes = append(in.out, result), append(in.writes, l.storageOf[result])
	}
	if in.record.InPlace || in.record.Overwrites != nil {
		in.allowInPlace()
	}
	l.instructions = append(l.instructions, &in)
}

// allowInPlace lets each result have the memory of the operand that the record names for it, unless that is another operand too.
func (in *instruction) allowInPlace() {
	in.overwrites = map[int][]int{}
	uses := map[int]int{}
	for _, read := range in.reads {
		uses[read]++
	}
	for result, written := range in.writes {
		operand, allowed := in.record.Overwrites[result]
		if in.record.InPlace {
			operand, allowed = result, true
		}
		if allowed && uses[in.reads[operand]] == 1 {
			in.overwrites[written] = in.reads[operand : operand+1]
		}
	}
}

// addSums adds an all-reduce that reads the members' operands where they lie.
func (l *lowering) addSums(in instruction, n *customdevice.Node) {
	in.member, in.waits = everyone, false
	for i, v := range n.Operands {
		s := summand{total: l.slotOf(n.Results[i], everyone), finite: -1}
		for member := range l.members {
			s.terms = append(s.terms, l.slotOf(v, member))
			l.under(s.terms[member]).readers++
		}
		in.sums = append(in.sums, s)
	}
	l.bindSums(&in)
	l.instructions = append(l.instructions, &in)
}
