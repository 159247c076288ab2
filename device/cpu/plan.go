package cpu

import (
	"slices"
)

// planMemory gives each storage the first gap of the arena that is free for as long as it is needed.
func (p *program) planMemory() {
	lastUse := make([]int, len(p.storages))
	for i, in := range p.instructions {
		for _, s := range slices.Concat(in.reads, in.writes) {
			lastUse[s] = i
		}
	}
	// overwritten returns a storage that an instruction is the last to read and may write over, or -1.
	taken := make([]bool, len(p.storages))
	overwritten := func(i, written int) int {
		for _, read := range p.instructions[i].overwrites[written] {
			if s := &p.storages[read]; lastUse[read] == i && !taken[read] && !s.external() && s.size == p.storages[written].size {
				taken[read] = true
				return read
			}
		}
		return -1
	}
	// What an output overwrites is made in the output's memory, which is then in the cache when its turn comes.
	for i, in := range slices.Backward(p.instructions) {
		for _, written := range in.writes {
			home := p.storages[written].home
			if p.storages[written].output {
				home = written
			}
			if home < 0 {
				continue
			}
			if read := overwritten(i, written); read >= 0 {
				p.storages[read].home = home
			}
		}
	}
	free, live := newGaps(), make([]bool, len(p.storages))
	for i, in := range p.instructions {
		for _, written := range in.writes {
			s := &p.storages[written]
			if s.output || s.home >= 0 {
				continue
			}
			live[written] = true
			if read := overwritten(i, written); read >= 0 {
				s.offset, live[read] = p.storages[read].offset, false
				continue
			}
			s.offset = free.take(s.size)
			p.arena = max(p.arena, s.offset+s.size)
		}
		for _, used := range slices.Concat(in.reads, in.writes) {
			if live[used] && lastUse[used] == i {
				live[used] = false
				free.give(p.storages[used].offset, p.storages[used].size)
			}
		}
	}
}

// listArguments finds the values that kernels take as tensors.
func (p *program) listArguments() {
	for _, in := range p.instructions {
		if in.chain == nil {
			p.arguments = append(append(p.arguments, in.in...), in.out...)
		}
	}
	slices.Sort(p.arguments)
	p.arguments = slices.Compact(p.arguments)
	for _, v := range p.arguments {
		// A value that was fused away may still lend its shape, and any memory will do for that.
		if s := &p.storages[p.storageOf[v]]; s.offset < 0 && s.home < 0 && !s.external() {
			s.offset, p.arena = 0, max(p.arena, s.size)
		}
	}
}

func (s *storage) external() bool { return s.input || s.output || s.constant != nil }
