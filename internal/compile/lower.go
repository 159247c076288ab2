package compile

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A lowering turns the nodes of a graph into instructions.
type lowering struct {
	*Program
	graph     *customdevice.Graph
	slots     [][]Slot          // by value: one for each member, or one for all
	oldValues map[string][]Slot // by variable: what has been read of it, and not yet replaced
}

// lower returns nil if an op has no kernel.
func lower(g *customdevice.Graph, target Target) *Program {
	l := lowering{Program: &Program{Members: target.count(), target: target}, graph: g, oldValues: map[string][]Slot{}}
	for i := range g.Inputs() {
		for _, v := range l.define(customdevice.Value(i)) {
			l.Under(v).Operand = i
		}
	}
	for i, n := range g.Nodes() {
		def, err := customdevice.LookupOp(n.Op.Name)
		if err != nil || def.Kernel == nil && !def.View {
			return nil
		}
		l.lowerNode(i, &n, def)
	}
	l.Results = make([][]Slot, l.Members)
	for member := range l.Results {
		for _, v := range g.Outputs() {
			result := l.slotOf(v, member)
			l.Results[member] = append(l.Results[member], result)
			l.Under(result).Output, l.Under(result).Returned = true, true
		}
	}
	return l.Program
}

// holders returns the members that have a slot of their own for a value.
func (l *lowering) holders(v customdevice.Value) []int {
	if l.isShared(v) {
		return []int{Everyone}
	}
	return l.each()
}

func (l *lowering) isShared(v customdevice.Value) bool {
	return l.Members == 1 || l.graph.Type(v).Kind == customdevice.Mirrored
}

func (l *lowering) each() []int {
	members := make([]int, l.Members)
	for i := range members {
		members[i] = i
	}
	return members
}

func (l *lowering) typeOf(v customdevice.Value, member int) customdevice.Type {
	replica := l.target.replica(max(member, 0))
	return l.graph.Type(v).Part(replica, replica+1)
}

// slotOf returns a member's slot for a value. For everyone it is the first member's.
func (l *lowering) slotOf(v customdevice.Value, member int) Slot {
	return l.slots[v][min(max(member, 0), len(l.slots[v])-1)]
}

// define gives the next value its storages.
func (l *lowering) define(v customdevice.Value) (slots []Slot) {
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
		l.Idle = append(l.Idle, index)
	case record.Collective && !record.Routes && l.target.Alone && l.keepsLengths(n):
		for i, v := range n.Results {
			l.defineView(v, n.Operands[i])
		}
		l.Idle = append(l.Idle, index)
	case def.Name == customdevice.OpConst:
		l.Under(l.define(n.Results[0])[0]).Constant = catalog.LiteralTensor(ir.Attrs(n.Op.Attrs))
		l.Idle = append(l.Idle, index)
	default:
		for _, v := range n.Results {
			l.define(v)
		}
		l.addInstructions(Instruction{Nodes: []int{index}, Record: record, Kernel: def.Kernel, Attrs: n.Op.Attrs}, n, def)
	}
	if record.Effect == catalog.Notice {
		l.noteVariable(n, record)
	}
}

// keepsLengths reports whether each result of a node has as many elements as the operand in its place. That holds for most
// collectives over one replica, unless the graph was made for more.
func (l *lowering) keepsLengths(n *customdevice.Node) bool {
	return slices.EqualFunc(n.Operands, n.Results, func(a, b customdevice.Value) bool { return l.graph.Type(a).Len(1) == l.graph.Type(b).Len(1) })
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
		l.Under(v).assigned = true
	}
	for _, v := range l.oldValues[name] {
		l.Under(v).Retires = true
	}
	delete(l.oldValues, name)
}

func (l *lowering) defineView(v, of customdevice.Value) {
	var slots []Slot
	for _, member := range l.holders(v) {
		slots = append(slots, l.newSlot(l.typeOf(v, member), l.StorageOf[l.slotOf(of, member)]))
	}
	l.slots = append(l.slots, slots)
}

// addInstructions adds one for all members, or one for each.
func (l *lowering) addInstructions(common Instruction, n *customdevice.Node, def *customdevice.OpDef) {
	// What a registered op does is not known, so each member runs it, as it would alone.
	common.Waits = l.Members > 1 && (def.Collective || !common.Record.BuiltIn())
	deciding := n.Results
	if len(deciding) == 0 {
		deciding = n.Operands
	}
	switch allShared := !slices.ContainsFunc(deciding, func(v customdevice.Value) bool { return !l.isShared(v) }); {
	case common.Waits && l.target.Complete && common.Record.Combines != nil:
		l.addSums(common, n)
	case common.Waits && l.target.Complete && common.Record.Gathers && !l.target.GPU:
		l.addJoin(common, n)
	case allShared && !common.Waits:
		l.addInstruction(common, n, def, Everyone)
	default:
		for member := range l.Members {
			l.addInstruction(common, n, def, member)
		}
	}
}

func (l *lowering) addInstruction(in Instruction, n *customdevice.Node, def *customdevice.OpDef, member int) {
	in.Member, in.Nodes = member, slices.Clone(in.Nodes)
	for i, v := range n.Operands {
		in.In = append(in.In, l.slotOf(v, member))
		if def.Reads(i) {
			l.read(&in, in.In[i])
		}
	}
	for _, v := range n.Results {
		result := l.slotOf(v, member)
		if member > 0 && l.isShared(v) { // all keep the first member's
			result = l.newStorage(l.Types[result], member)
		}
		in.Out, in.Writes = append(in.Out, result), append(in.Writes, l.StorageOf[result])
	}
	if in.Record.InPlace || in.Record.Overwrites != nil {
		in.allowInPlace()
	}
	l.instructions = append(l.instructions, &in)
}

// allowInPlace lets each result have the memory of the operand that the record names for it, unless that is another operand too.
func (in *Instruction) allowInPlace() {
	in.overwrites = map[int][]int{}
	uses := map[int]int{}
	for _, read := range in.Reads {
		uses[read]++
	}
	for result, written := range in.Writes {
		operand, allowed := in.Record.Overwrites[result]
		if in.Record.InPlace {
			operand, allowed = result, true
		}
		if allowed && uses[in.Reads[operand]] == 1 {
			in.overwrites[written] = in.Reads[operand : operand+1]
		}
	}
}

// addSums adds an all-reduce that reads the members' operands where they lie.
func (l *lowering) addSums(in Instruction, n *customdevice.Node) {
	in.Member, in.Waits = Everyone, false
	for i, v := range n.Operands {
		s := Summand{Total: l.slotOf(n.Results[i], Everyone), finite: -1}
		for member := range l.Members {
			s.Terms = append(s.Terms, l.slotOf(v, member))
			l.Under(s.Terms[member]).Readers++
		}
		in.Sums = append(in.Sums, s)
	}
	l.bindSums(&in)
	l.instructions = append(l.instructions, &in)
}

// addJoin adds an all-gather that copies the members' operands from where they lie.
func (l *lowering) addJoin(in Instruction, n *customdevice.Node) {
	in.Member, in.Waits = Everyone, false
	for member := range l.Members {
		in.In = append(in.In, l.slotOf(n.Operands[0], member))
		l.read(&in, in.In[member])
	}
	in.Out = []Slot{l.slotOf(n.Results[0], Everyone)}
	in.Writes = l.storagesOf(in.Out)
	in.Kernel = func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, parts, out []*tensor.Tensor) error {
		return kernel.Join(ctx, out[0], parts)
	}
	l.instructions = append(l.instructions, &in)
}
