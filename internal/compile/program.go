// Package compile turns a graph into a program for the CPU or a GPU. It drops views, fuses ops and plans the memory, none
// of which changes a bit of a result.
package compile

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A Program is a graph as the members of a union run it together. What is mirrored is there once, and the rest once for
// each member. Views are gone, ops are fused, and what lives only during a call has its place in one block of memory, the
// arena. It never changes once it is compiled, and does not keep its graph alive.
type Program struct {
	Key       Key
	target    Target
	Members   int
	Types     []customdevice.Type // by slot
	StorageOf []int               // by slot
	Storages  []Storage
	Ports     []int    // the storages that are inputs or outputs, in that order
	Results   [][]Slot // by member, and by output of the graph
	Stages    []Stage
	Updates   []*Update
	Arena     int     // its size
	Regions   []int64 // the bytes of the arena that each member alone needs
	Arguments []Slot  // those that kernels take as tensors
	Idle      []int   // the nodes that need no work

	instructions []*Instruction // in the order of the graph, until they are in stages
}

// A Slot is a value of the graph on one member or, if it is mirrored, on all.
type Slot int

// Everyone stands in for a member's index where all members have one storage, or one instruction.
const Everyone = -1

// A Storage is the memory of a slot and of its views.
type Storage struct {
	Slot     Slot
	Size     int
	Member   int
	Operand  int // the input of the graph that it is, or -1
	Port     int // its place among the ports, or -1
	Constant *tensor.Tensor
	Output   bool // it outlives the call, in a block of its own
	assigned bool // it is a variable's next value
	Retires  bool // it is the old value of a variable that the call assigns
	Returned bool // it is a result of the graph, and not only an operand of an update
	Deferred bool // an update computes it, after the call
	Readers  int  // reads of its elements by instructions
	Offset   int  // in the arena, or -1
	Home     int  // the output whose memory it has until that is written, or -1
}

// Input reports whether the storage is an operand of the call.
func (s *Storage) Input() bool { return s.Operand >= 0 }

func (s *Storage) external() bool { return s.Input() || s.Output || s.Constant != nil }

// An Instruction is one kernel call.
type Instruction struct {
	Nodes       []int       // those that it stands for; errors name the first
	Record      *catalog.Op // of the first; nil for a plain chain
	Member      int
	Waits       bool                // it may wait for other members
	Kernel      customdevice.Kernel // on the host
	Attrs       customdevice.Attrs
	In, Out     []Slot
	Reads       []int // storages
	Writes      []int
	layouts     map[int]kernel.Layout // by operand, where that is not its slot's elements in order
	Relu        bool                  // it is a product or a convolution that ends with one
	Sums        []Summand             // of an all-reduce among the members
	Copies      []Copy                // by operand, of a transpose, slice or join some of whose operands do not lie in order
	Product     *Product              // in place of a kernel
	Convolution *Convolution          // likewise, on a CPU
	Chain       *kernel.Chain         // in place of a kernel, with storages as its arrays; with a record, that folds it
	Background  []*Instruction        // in place of a kernel: it starts these, one for each member
	Awaits      *Instruction          // in place of a kernel: it waits for what that has started
	// overwrites lists, for each storage that it writes, those that it reads and that may have the same memory.
	overwrites map[int][]int
}

// is reports whether the instruction is nothing but an elementwise loop.
func (in *Instruction) is(loop kernel.Op) bool {
	return in.Record.Loop != nil && *in.Record.Loop == loop && in.Record.Effect == catalog.Pure
}

func compile(g *customdevice.Graph, target Target) *Program {
	p := lower(g, target)
	if p == nil {
		return nil
	}
	p.fuseEpilogues()
	p.skipCopies()
	p.describeProducts()
	if !target.GPU {
		p.fuseForCaches()
	}
	if target.Networked {
		p.overlapCollectives()
	}
	p.formStages()
	for _, s := range p.Stages {
		for i, sequence := range s.Sequences {
			s.Sequences[i] = p.fuseChains(sequence)
		}
	}
	p.planMemory()
	p.listArguments()
	p.listPorts()
	p.forgetPlanning()
	return p
}

// fuseForCaches has a CPU do more with each stretch of a large value while that is near the core.
func (p *Program) fuseForCaches() {
	if p.Members > 1 {
		p.stackProducts()
		p.fuseSums()
		p.skipJoins()
	}
	p.describeConvolutions()
	p.fuseFolds()
	p.deferRowUpdates()
	p.deferUpdates()
}

func (p *Program) listPorts() {
	for i := range p.Storages {
		if s := &p.Storages[i]; s.Input() || s.Output {
			s.Port, p.Ports = len(p.Ports), append(p.Ports, i)
		}
	}
}

// forgetPlanning drops what only the compiler needs.
func (p *Program) forgetPlanning() {
	for _, in := range p.Staged() {
		in.overwrites, in.layouts = nil, nil
	}
}

// newSlot returns one that shows a storage.
func (p *Program) newSlot(t customdevice.Type, storage int) Slot {
	p.Types, p.StorageOf = append(p.Types, t), append(p.StorageOf, storage)
	return Slot(len(p.Types) - 1)
}

// newStorage returns the first slot of a new storage.
func (p *Program) newStorage(t customdevice.Type, member int) Slot {
	v := p.newSlot(t, len(p.Storages))
	p.Storages = append(p.Storages, Storage{Slot: v, Size: t.Shape().Len() * t.DType.Size(), Member: member, Operand: -1, Port: -1, Offset: -1, Home: -1})
	return v
}

// Under returns the storage of a slot. It is valid until the next is made.
func (p *Program) Under(v Slot) *Storage { return &p.Storages[p.StorageOf[v]] }

// read counts a slot's storage among those that an instruction reads.
func (p *Program) read(in *Instruction, v Slot) {
	in.Reads = append(in.Reads, p.StorageOf[v])
	p.Under(v).Readers++
}

// replace puts instructions in the places of others, and drops those that nil stands for.
func (p *Program) replace(replaced map[*Instruction]*Instruction) {
	for i, in := range p.instructions {
		if other, ok := replaced[in]; ok {
			p.instructions[i] = other
		}
	}
	p.instructions = slices.DeleteFunc(p.instructions, func(in *Instruction) bool { return in == nil })
}
