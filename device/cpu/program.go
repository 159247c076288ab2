package cpu

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A program is a graph as the members of a union run it together. What is mirrored is there once, and the rest once for
// each member. Views are gone, ops are fused, and what lives only during a call has its place in one block of memory, the
// arena. It never changes once it is compiled, and does not keep its graph alive.
type program struct {
	key       programKey
	members   int
	types     []customdevice.Type // by slot
	storageOf []int               // by slot
	storages  []storage
	ports     []int    // the storages that are inputs or outputs, in that order
	results   [][]slot // by member, and by output of the graph
	stages    []stage
	updates   []*update
	arena     int    // its size
	regions   split  // of the arena, by member
	arguments []slot // those that kernels take as tensors
	idle      []int  // the nodes that need no work

	instructions []*instruction // in the order of the graph, until they are in stages
}

// A slot is a value of the graph on one member or, if it is mirrored, on all.
type slot int

// everyone stands in for a member's index where all members have one storage, or one instruction.
const everyone = -1

// A storage is the memory of a slot and of its views.
type storage struct {
	slot     slot
	size     int
	member   int
	operand  int // the input of the graph that it is, or -1
	port     int // its place among the ports, or -1
	constant *tensor.Tensor
	output   bool // it outlives the call, in a block of its own
	assigned bool // it is a variable's next value
	retires  bool // it is the old value of a variable that the call assigns
	returned bool // it is a result of the graph, and not only an operand of an update
	deferred bool // an update computes it, after the call
	readers  int  // reads of its elements by instructions
	offset   int  // in the arena, or -1
	home     int  // the output whose memory it has until that is written, or -1
}

func (s *storage) input() bool { return s.operand >= 0 }

func (s *storage) external() bool { return s.input() || s.output || s.constant != nil }

// An instruction is one kernel call.
type instruction struct {
	nodes   []int       // those that it stands for; errors name the first
	record  *catalog.Op // of the first; nil for a plain chain
	member  int
	waits   bool // it may wait for other members
	kernel  customdevice.Kernel
	attrs   customdevice.Attrs
	in, out []slot
	reads   []int // storages
	writes  []int

	layouts map[int]kernel.Layout // by operand, where that is not its slot's elements in order
	relu    bool                  // it is a product or a convolution that ends with one
	sums    []summand             // of an all-reduce among the members
	product *product              // in place of a kernel
	chain   *kernel.Chain         // in place of a kernel, with storages as its arrays; with a record, that folds it
	// overwrites lists, for each storage that it writes, those that it reads and that may have the same memory.
	overwrites map[int][]int
}

// is reports whether the instruction is nothing but an elementwise loop.
func (in *instruction) is(loop kernel.Op) bool {
	return in.record.Loop != nil && *in.record.Loop == loop && in.record.Effect == catalog.Pure
}

// compile returns nil for a graph that the members cannot run together.
func compile(g *customdevice.Graph, members lineup) *program {
	p := lower(g, members)
	if p == nil {
		return nil
	}
	p.fuseEpilogues()
	p.skipCopies()
	p.describeProducts()
	if p.members > 1 {
		p.stackProducts()
		p.fuseSums()
	}
	p.fuseFolds()
	p.deferUpdates()
	p.formStages()
	for _, s := range p.stages {
		for i, sequence := range s.sequences {
			s.sequences[i] = p.fuseChains(sequence)
		}
	}
	p.planMemory()
	p.listArguments()
	p.listPorts()
	p.forgetPlanning()
	return p
}

func (p *program) listPorts() {
	for i := range p.storages {
		if s := &p.storages[i]; s.input() || s.output {
			s.port, p.ports = len(p.ports), append(p.ports, i)
		}
	}
}

// forgetPlanning drops what only the compiler needs.
func (p *program) forgetPlanning() {
	for _, in := range p.staged() {
		in.reads, in.overwrites, in.sums, in.layouts = nil, nil, nil, nil
	}
}

// newSlot returns one that shows a storage.
func (p *program) newSlot(t customdevice.Type, storage int) slot {
	p.types, p.storageOf = append(p.types, t), append(p.storageOf, storage)
	return slot(len(p.types) - 1)
}

// newStorage returns the first slot of a new storage.
func (p *program) newStorage(t customdevice.Type, member int) slot {
	v := p.newSlot(t, len(p.storages))
	p.storages = append(p.storages, storage{slot: v, size: t.Shape().Len() * t.DType.Size(), member: member, operand: -1, port: -1, offset: -1, home: -1})
	return v
}

// under returns the storage of a slot. It is valid until the next is made.
func (p *program) under(v slot) *storage { return &p.storages[p.storageOf[v]] }

// read counts a slot's storage among those that an instruction reads.
func (p *program) read(in *instruction, v slot) {
	in.reads = append(in.reads, p.storageOf[v])
	p.under(v).readers++
}

// replace puts instructions in the places of others, and drops those that nil stands for.
func (p *program) replace(replaced map[*instruction]*instruction) {
	for i, in := range p.instructions {
		if other, ok := replaced[in]; ok {
			p.instructions[i] = other
		}
	}
	p.instructions = slices.DeleteFunc(p.instructions, func(in *instruction) bool { return in == nil })
}
