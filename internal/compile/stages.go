package compile

import "slices"

// A Stage is instructions that need nothing more from the stages before it. It has one sequence for everyone, or one for each
// member. Sequences run side by side, and none reads what another writes.
type Stage struct {
	Sequences [][]*Instruction
	Waits     bool // each sequence needs a goroutine of its own, since they may wait for each other
	Bytes     int  // that its instructions touch
}

// LargeBytes is the size from which a value is worth a wait for other cores.
const LargeBytes = 32 << 10

// formStages cuts the instructions into as few stages as it cheaply can, since each ends with a wait for the slowest core.
func (p *Program) formStages() {
	var joint, apart []*Instruction // the next two stages
	flush := func() {
		p.addStage(joint)
		p.addStage(apart)
		joint, apart = nil, nil
	}
	for _, in := range p.instructions {
		switch {
		case in.Member != Everyone:
			// The first member writes a mirrored result for all, so a stage that waits has only one op.
			if len(apart) > 0 && (in.Waits || apart[0].Waits) && in.Nodes[0] != apart[0].Nodes[0] {
				flush()
			}
			apart = append(apart, in)
		case len(apart) > 0 && (apart[0].Waits || !p.canGoFirst(in)):
			flush()
			fallthrough
		default:
			joint = append(joint, in)
		}
	}
	flush()
	p.instructions = nil
}

// canGoFirst reports whether an instruction for everyone can run before those of the members that precede it. A large one
// stays where it is, or its result would take memory for longer.
func (p *Program) canGoFirst(in *Instruction) bool {
	return !in.Record.HasEffect() && p.bytesOf(in.Writes) < LargeBytes &&
		!slices.ContainsFunc(in.Reads, func(s int) bool { return p.Storages[s].Member != Everyone })
}

func (p *Program) bytesOf(storages []int) (bytes int) {
	for _, s := range storages {
		bytes += p.Storages[s].Size
	}
	return bytes
}

func (p *Program) addStage(instructions []*Instruction) {
	if len(instructions) == 0 {
		return
	}
	s := Stage{Sequences: make([][]*Instruction, 1), Waits: instructions[0].Waits}
	if instructions[0].Member != Everyone {
		s.Sequences = make([][]*Instruction, p.Members)
	}
	for _, in := range instructions {
		sequence := max(in.Member, 0)
		s.Sequences[sequence] = append(s.Sequences[sequence], in)
		s.Bytes += p.bytesOf(in.Reads) + p.bytesOf(in.Writes)
	}
	p.Stages = append(p.Stages, s)
}

// Staged returns all instructions, stage by stage and sequence by sequence.
func (p *Program) Staged() (all []*Instruction) {
	for _, s := range p.Stages {
		for _, sequence := range s.Sequences {
			all = append(all, sequence...)
		}
	}
	return all
}
