package cpu

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A program is a graph as this device runs it. Views are gone, ops are fused, and what lives only during a call has its
// place in one block of memory, the arena. It never changes once it is compiled.
type program struct {
	graph        *customdevice.Graph // only while it is being compiled
	key          graphKey
	storageOf    []int // by value
	storages     []storage
	outputs      []int // the storages that a call allocates
	instructions []*instruction
	arena        int                  // its size
	arguments    []customdevice.Value // the values that kernels take as tensors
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
	home     int // the output whose memory it has until that is written, or -1
}

// An instruction is one kernel call.
type instruction struct {
	nodes   []int       // those that it stands for; errors name the first
	record  *catalog.Op // of the first
	kernel  customdevice.Kernel
	attrs   customdevice.Attrs
	in, out []customdevice.Value
	reads   []int // storages
	writes  []int

	chain *kernel.Chain // in place of a kernel, with storages as its arrays
	// overwrites lists, for each storage that it writes, those that it reads and that may have the same memory.
	overwrites map[int][]int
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
			p.newStorage(n.Results[0]).constant = catalog.LiteralTensor(ir.Attrs(n.Op.Attrs))
			p.idle = append(p.idle, i)
		default:
			p.addInstruction(i, n, def)
		}
	}
	for _, v := range g.Outputs() {
		s := &p.storages[p.storageOf[v]]
		if !s.output && !s.input {
			p.outputs = append(p.outputs, p.storageOf[v])
		}
		s.output = true
	}
	p.fuseEpilogues()
	p.fuseChains()
	p.planMemory()
	p.listArguments()
	return p
}

// forgetPlanning drops what only the compiler needs.
func (p *program) forgetPlanning() {
	p.graph = nil
	for _, in := range p.instructions {
		in.reads, in.writes, in.overwrites = nil, nil, nil
	}
}

func (p *program) newStorage(v customdevice.Value) *storage {
	t := p.graph.Type(v)
	p.storageOf = append(p.storageOf, len(p.storages))
	p.storages = append(p.storages, storage{value: v, size: t.Shape().Len() * t.DType.Size(), offset: -1, home: -1})
	return &p.storages[len(p.storages)-1]
}

func (p *program) addInstruction(index int, n customdevice.Node, def *customdevice.OpDef) {
	in := &instruction{nodes: []int{index}, record: catalog.Of(def.Name), kernel: def.Kernel, attrs: n.Op.Attrs, in: n.Operands, out: n.Results}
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
	if in.record.InPlace {
		in.overwrites = map[int][]int{}
		uses := map[int]int{}
		for _, read := range in.reads {
			uses[read]++
		}
		for i, read := range in.reads {
			if uses[read] == 1 {
				in.overwrites[in.writes[i]] = in.reads[i : i+1]
			}
		}
	}
	p.instructions = append(p.instructions, in)
}

// is reports whether the instruction is nothing but an elementwise loop.
func (in *instruction) is(loop kernel.Op) bool {
	return in.record.Loop != nil && *in.record.Loop == loop && in.record.Effect == catalog.Pure
}
