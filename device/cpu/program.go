package cpu

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A program is a graph as this device runs it. Views are gone, ops are fused, and what lives only during a call has its
// place in one block of memory, the arena. It never changes once it is compiled.
type program struct {
	graph        *customdevice.Graph
	storageOf    []int // by value
	storages     []storage
	instructions []*instruction
	arena        int                  // its size
	headed       []customdevice.Value // the values that kernels take as tensors
	idle         []int                // the nodes that need no work
}

// A storage is the memory of a value and of its views.
type storage struct {
	value    customdevice.Value
	size     int
	constant *tensor.Tensor
	input    bool
	output   bool
	readers  int // reads of its elements by nodes
	offset   int // in the arena, or -1
}

// An instruction is one kernel call.
type instruction struct {
	nodes   []int // those that it stands for; errors name the first
	kernel  customdevice.Kernel
	attrs   customdevice.Attrs
	in, out []customdevice.Value
	reads   []int // storages
	writes  []int

	chain *kernel.Chain // in place of a kernel, with storages as its arrays
	// overwrites says which of the storages that it reads may share memory with one that it writes.
	overwrites func(written, read int) bool
}

// compile returns nil if an op has no kernel.
func compile(g *customdevice.Graph) *program {
	p := &program{graph: g}
	for v := range g.Inputs() {
		p.newStorage(customdevice.Value(v)).input = true
	}
	for i, n := range g.Nodes() {
		def, err := customdevice.LookupOp(n.Op.Name)
		switch {
		case err != nil || def.Kernel == nil && !def.View:
			return nil
		case def.View:
			p.storageOf, p.idle = append(p.storageOf, p.storageOf[n.Operands[0]]), append(p.idle, i)
		case n.Op.Name == customdevice.OpConst:
			p.newStorage(n.Results[0]).constant, p.idle = n.Op.Attrs.Tensor("value"), append(p.idle, i)
		default:
			p.addInstruction(i, n, def)
		}
	}
	for _, v := range g.Outputs() {
		p.storages[p.storageOf[v]].output = true
	}
	p.fuseEpilogues()
	p.fuseChains()
	p.planMemory()
	return p
}

func (p *program) newStorage(v customdevice.Value) *storage {
	t := p.graph.Type(v)
	p.storageOf = append(p.storageOf, len(p.storages))
	p.storages = append(p.storages, storage{value: v, size: t.Shape().Len() * t.DType.Size(), offset: -1})
	return &p.storages[len(p.storages)-1]
}

func (p *program) addInstruction(index int, n customdevice.Node, def *customdevice.OpDef) {
	in := &instruction{nodes: []int{index}, kernel: def.Kernel, attrs: n.Op.Attrs, in: n.Operands, out: n.Results}
	for i, v := range n.Operands {
		if def.Reads(i) {
			in.reads = append(in.reads, p.storageOf[v])
			p.storages[p.storageOf[v]].readers++
		}
	}
	for _, v := range n.Results {
		p.newStorage(v)
		in.writes = append(in.writes, p.storageOf[v])
	}
	if n.Op.Name == "AllReduce" {
		in.overwrites = func(written, read int) bool {
			return read == in.reads[slices.Index(in.writes, written)] && p.storages[read].readers == 1
		}
	}
	p.instructions = append(p.instructions, in)
}

func (p *program) nameOf(in *instruction) string { return p.graph.Nodes()[in.nodes[0]].Op.Name }

// planMemory gives each storage the first gap of the arena that is free for as long as it is needed.
func (p *program) planMemory() {
	lastUse := make([]int, len(p.storages))
	for i, in := range p.instructions {
		for _, s := range slices.Concat(in.reads, in.writes) {
			lastUse[s] = i
		}
	}
	var live []int // in order of offset
	for i, in := range p.instructions {
		for _, written := range in.writes {
			s := &p.storages[written]
			if s.output {
				continue
			}
			if dying := slices.IndexFunc(live, func(read int) bool {
				return lastUse[read] == i && p.storages[read].size == s.size && slices.Contains(in.reads, read) && in.overwrites != nil && in.overwrites(written, read)
			}); dying >= 0 {
				s.offset, live[dying] = p.storages[live[dying]].offset, written
				continue
			}
			var position int
			s.offset, position = p.firstGap(live, s.size)
			live, p.arena = slices.Insert(live, position, written), max(p.arena, s.offset+s.size)
		}
		live = slices.DeleteFunc(live, func(s int) bool { return lastUse[s] == i })
	}
	for _, in := range p.instructions {
		if in.chain == nil {
			p.headed = append(append(p.headed, in.in...), in.out...)
		}
	}
	slices.Sort(p.headed)
	p.headed = slices.Compact(p.headed)
	for _, v := range p.headed {
		// A value that was fused away may still lend its shape, and any memory will do for that.
		if s := &p.storages[p.storageOf[v]]; s.offset < 0 && !s.external() {
			s.offset, p.arena = 0, max(p.arena, s.size)
		}
	}
}

func (s *storage) external() bool { return s.input || s.output || s.constant != nil }

func (p *program) firstGap(live []int, size int) (offset, position int) {
	for position, other := range live {
		if s := p.storages[other]; s.offset-offset < size {
			offset = (s.offset + s.size + minBlock - 1) / minBlock * minBlock
		} else {
			return offset, position
		}
	}
	return offset, len(live)
}
