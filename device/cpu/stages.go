package cpu

import "slices"

// A stage is instructions that need nothing more from the stages before it. It has one sequence for everyone, or one for each
// member. Sequences run side by side, and none reads what another writes.
type stage struct {
	sequences [][]*instruction
	waits     bool // each sequence needs a goroutine of its own, since they may wait for each other
	bytes     int  // that its instructions touch
}

// largeBytes is the size from which a value is worth a wait for other cores.
const largeBytes = 32 << 10

// formStages cuts the instructions into as few stages as it cheaply can, since each ends with a wait for the slowest core.
func (p *program) formStages() {
	var joint, apart []*instruction // the next two stages
	flush := func() {
		p.addStage(joint)
		p.addStage(apart)
		joint, apart = nil, nil
	}
	for _, in := range p.instructions {
		switch {
		case in.member != everyone:
			// The first member writes a mirrored result for all, so a stage that waits has only one op.
			if len(apart) > 0 && (in.waits || apart[0].waits) && in.nodes[0] != apart[0].nodes[0] {
				flush()
			}
			apart = append(apart, in)
		case len(apart) > 0 && (apart[0].waits || !p.canGoFirst(in)):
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
func (p *program) canGoFirst(in *instruction) bool {
	return !in.record.HasEffect() && p.bytesOf(in.writes) < largeBytes &&
		!slices.ContainsFunc(in.reads, func(s int) bool { return p.storages[s].member != everyone })
}

func (p *program) bytesOf(storages []int) (bytes int) {
	for _, s := range storages {
		bytes += p.storages[s].size
	}
	return bytes
}

func (p *program) addStage(instructions []*instruction) {
	if len(instructions) == 0 {
		return
	}
	s := stage{sequences: make([][]*instruction, 1), waits: instructions[0].waits}
	if instructions[0].member != everyone {
		s.sequences = make([][]*instruction, p.members)
	}
	for _, in := range instructions {
		sequence := max(in.member, 0)
		s.sequences[sequence] = append(s.sequences[sequence], in)
		s.bytes += p.bytesOf(in.reads) + p.bytesOf(in.writes)
	}
	p.stages = append(p.stages, s)
}

// staged returns all instructions, stage by stage and sequence by sequence.
func (p *program) staged() (all []*instruction) {
	for _, s := range p.stages {
		for _, sequence := range s.sequences {
			all = append(all, sequence...)
		}
	}
	return all
}
