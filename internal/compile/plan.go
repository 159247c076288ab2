package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/memory"
)

// A planner places the storages that live only during a call. Each member has a region of the arena, and so has what they
// share. Only one sequence of a stage takes memory from a region, so it can plan as if the sequences ran one after another.
type planner struct {
	*Program
	instructions []*Instruction
	lastUse      []int  // by storage
	taken        []bool // by storage: a result has its memory
}

// planMemory gives each storage the first gap of its region that is free for as long as it is needed.
func (p *Program) planMemory() {
	l := planner{Program: p, instructions: p.Staged(), lastUse: make([]int, len(p.Storages)), taken: make([]bool, len(p.Storages))}
	for i, in := range l.instructions {
		for _, s := range slices.Concat(in.Reads, in.Writes) {
			l.lastUse[s] = i
		}
	}
	l.holdWhileInFlight()
	l.findHomes()
	starts := make([]int, 1+p.Members)
	for region, size := range l.fillRegions() {
		starts[region], p.Arena = p.Arena, p.Arena+memory.Aligned(size)
		if region > 0 {
			p.Regions = append(p.Regions, int64(size))
		}
	}
	for i := range p.Storages {
		if s := &p.Storages[i]; s.Offset >= 0 {
			s.Offset += starts[s.region()]
		}
	}
}

func (s *Storage) region() int { return s.Member - Everyone }

// overwritable returns a storage that an instruction is the last to read and may write over, or -1.
func (l *planner) overwritable(i, written int) int {
	result := &l.Storages[written]
	for _, read := range l.instructions[i].overwrites[written] {
		s := &l.Storages[read]
		if l.lastUse[read] == i && !l.taken[read] && !s.external() && s.Size == result.Size && s.Member == result.Member {
			return read
		}
	}
	return -1
}

// overwritten is overwritable, and gives the result that storage's memory.
func (l *planner) overwritten(i, written int) int {
	read := l.overwritable(i, written)
	if read >= 0 {
		l.taken[read] = true
	}
	return read
}

// findHomes has what an output overwrites made in the output's memory, which is then in the cache when its turn comes.
func (l *planner) findHomes() {
	for i, in := range slices.Backward(l.instructions) {
		for _, written := range in.Writes {
			home := l.Storages[written].Home
			if l.Storages[written].Output {
				home = written
			}
			if home < 0 {
				continue
			}
			if read := l.overwritten(i, written); read >= 0 {
				l.Storages[read].Home = home
			}
		}
	}
}

// fillRegions sets the offsets within the regions, and returns the size of each.
func (l *planner) fillRegions() (sizes []int) {
	var free []gaps
	for range 1 + l.Members {
		free, sizes = append(free, newGaps()), append(sizes, 0)
	}
	live := make([]bool, len(l.Storages))
	for i, in := range l.instructions {
		for _, written := range in.Writes {
			s := &l.Storages[written]
			if s.Output || s.Home >= 0 {
				continue
			}
			live[written] = true
			if read := l.overwritten(i, written); read >= 0 {
				s.Offset, live[read] = l.Storages[read].Offset, false
				continue
			}
			s.Offset = free[s.region()].take(s.Size)
			sizes[s.region()] = max(sizes[s.region()], s.Offset+s.Size)
		}
		for _, used := range slices.Concat(in.Reads, in.Writes) {
			if s := &l.Storages[used]; live[used] && l.lastUse[used] == i {
				live[used] = false
				free[s.region()].give(s.Offset, s.Size)
			}
		}
	}
	return sizes
}

// listArguments finds the slots that kernels take as tensors.
func (p *Program) listArguments() {
	for _, in := range p.Staged() {
		if in.Chain == nil {
			p.Arguments = append(append(p.Arguments, in.In...), in.Out...)
		}
	}
	slices.Sort(p.Arguments)
	p.Arguments = slices.Compact(p.Arguments)
	for _, v := range p.Arguments {
		// A value that was fused away may still lend its shape, and any memory will do for that.
		if s := p.Under(v); s.Offset < 0 && s.Home < 0 && !s.external() {
			s.Offset, p.Arena = 0, max(p.Arena, s.Size)
		}
	}
}
