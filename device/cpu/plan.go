package cpu

import "slices"

// A planner places the storages that live only during a call. Each member has a region of the arena, and so has what they
// share. Only one sequence of a stage takes memory from a region, so it can plan as if the sequences ran one after another.
type planner struct {
	*program
	instructions []*instruction
	lastUse      []int  // by storage
	taken        []bool // by storage: a result has its memory
}

// planMemory gives each storage the first gap of its region that is free for as long as it is needed.
func (p *program) planMemory() {
	l := planner{program: p, instructions: p.staged(), lastUse: make([]int, len(p.storages)), taken: make([]bool, len(p.storages))}
	for i, in := range l.instructions {
		for _, s := range slices.Concat(in.reads, in.writes) {
			l.lastUse[s] = i
		}
	}
	l.findHomes()
	starts := make([]int, 1+p.members)
	for region, size := range l.fillRegions() {
		starts[region], p.arena = p.arena, p.arena+padded(size)
		if region > 0 {
			p.regions = append(p.regions, int64(size))
		}
	}
	for i := range p.storages {
		if s := &p.storages[i]; s.offset >= 0 {
			s.offset += starts[s.region()]
		}
	}
}

func (s *storage) region() int { return s.member - everyone }

// overwritten returns a storage that an instruction is the last to read and may write over, or -1.
func (l *planner) overwritten(i, written int) int {
	result := &l.storages[written]
	for _, read := range l.instructions[i].overwrites[written] {
		s := &l.storages[read]
		if l.lastUse[read] == i && !l.taken[read] && !s.external() && s.size == result.size && s.member == result.member {
			l.taken[read] = true
			return read
		}
	}
	return -1
}

// findHomes has what an output overwrites made in the output's memory, which is then in the cache when its turn comes.
func (l *planner) findHomes() {
	for i, in := range slices.Backward(l.instructions) {
		for _, written := range in.writes {
			home := l.storages[written].home
			if l.storages[written].output {
				home = written
			}
			if home < 0 {
				continue
			}
			if read := l.overwritten(i, written); read >= 0 {
				l.storages[read].home = home
			}
		}
	}
}

// fillRegions sets the offsets within the regions, and returns the size of each.
func (l *planner) fillRegions() (sizes []int) {
	var free []gaps
	for range 1 + l.members {
		free, sizes = append(free, newGaps()), append(sizes, 0)
	}
	live := make([]bool, len(l.storages))
	for i, in := range l.instructions {
		for _, written := range in.writes {
			s := &l.storages[written]
			if s.output || s.home >= 0 {
				continue
			}
			live[written] = true
			if read := l.overwritten(i, written); read >= 0 {
				s.offset, live[read] = l.storages[read].offset, false
				continue
			}
			s.offset = free[s.region()].take(s.size)
			sizes[s.region()] = max(sizes[s.region()], s.offset+s.size)
		}
		for _, used := range slices.Concat(in.reads, in.writes) {
			if s := &l.storages[used]; live[used] && l.lastUse[used] == i {
				live[used] = false
				free[s.region()].give(s.offset, s.size)
			}
		}
	}
	return sizes
}

// listArguments finds the slots that kernels take as tensors.
func (p *program) listArguments() {
	for _, in := range p.staged() {
		if in.chain == nil {
			p.arguments = append(append(p.arguments, in.in...), in.out...)
		}
	}
	slices.Sort(p.arguments)
	p.arguments = slices.Compact(p.arguments)
	for _, v := range p.arguments {
		// A value that was fused away may still lend its shape, and any memory will do for that.
		if s := p.under(v); s.offset < 0 && s.home < 0 && !s.external() {
			s.offset, p.arena = 0, max(p.arena, s.size)
		}
	}
}
