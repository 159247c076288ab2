package cpu

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// An update is the end of a program that turns large variables into their next values, element by element: an optimizer's
// work on one parameter and its state. A call does not run it. It returns a [pending] one, which runs when a result is
// first needed. By then the step has committed, the old values are no one else's, and the new ones can take their memory.
type update struct {
	nodes   []int
	chain   *kernel.Chain // its arrays are the inputs, and then the outputs
	inputs  []int         // storages
	outputs []int         // storages, in the order in which they are written
	donors  [][]int       // by output: the inputs that it may overwrite, the best first
}

// maxUpdateLinks bounds an update, whose links each take a little of the cache.
const maxUpdateLinks = 64

// deferUpdates takes the updates out of the instructions.
func (p *program) deferUpdates() {
	replaced := map[*instruction]*instruction{}
	for _, group := range connected(p.tail()) {
		if !p.changesState(group) {
			continue
		}
		p.updates = append(p.updates, p.newUpdate(group))
		for _, in := range group {
			replaced[in] = nil
		}
	}
	p.replace(replaced)
}

// tail returns the large elementwise instructions that lead to nothing but next values of variables.
func (p *program) tail() (tail []*instruction) {
	reads := map[int]int{} // by the tail
	for _, in := range slices.Backward(p.deferrable()) {
		written := in.writes[0]
		if s := &p.storages[written]; reads[written] < s.readers || s.output && !s.assigned {
			continue
		}
		tail = append(tail, in)
		for _, s := range in.reads {
			reads[s]++
		}
	}
	slices.Reverse(tail)
	return tail
}

// deferrable returns the large elementwise instructions that follow from at most one large value that the call makes
// otherwise, such as a gradient. That one has to outlive the call, as all terms of a long sum must not.
func (p *program) deferrable() (found []*instruction) {
	sources := map[int][]int{} // of each result that has been found: that one value, if any
	for _, in := range p.instructions {
		link, length, period := p.linkOf(in)
		if in.member != everyone || length == 0 || period != 0 || p.bytesOf(in.writes) < largeBytes {
			continue
		}
		var own []int
		for _, place := range link.Operands {
			inherited, derived := sources[place.Index]
			switch s := &p.storages[place.Index]; {
			case place.Spacing != kernel.Whole:
			case derived:
				own = append(own, inherited...)
			case !s.input() && s.constant == nil:
				own = append(own, place.Index)
			}
		}
		own = slices.Compact(own)
		if len(own) <= 1 {
			found, sources[in.writes[0]] = append(found, in), own
		}
	}
	return found
}

// connected groups instructions with those whose results they read, and keeps their order.
func connected(instructions []*instruction) (groups [][]*instruction) {
	parents, makers := make([]int, len(instructions)), map[int]int{}
	root := func(i int) int {
		for parents[i] != i {
			parents[i], i = parents[parents[i]], parents[i]
		}
		return i
	}
	for i, in := range instructions {
		parents[i], makers[in.writes[0]] = i, i
		for _, s := range in.reads {
			if maker, ok := makers[s]; ok {
				parents[root(maker)] = i
			}
		}
	}
	groups = make([][]*instruction, len(instructions))
	for i, in := range instructions {
		groups[root(i)] = append(groups[root(i)], in)
	}
	return slices.DeleteFunc(groups, func(group []*instruction) bool { return group == nil })
}

// changesState reports whether a group of the tail makes a variable's next value from an operand whose place it can take.
func (p *program) changesState(group []*instruction) bool {
	last := &p.storages[group[len(group)-1].writes[0]]
	isOld := func(s int) bool { return p.storages[s].input() && p.storages[s].size == last.size }
	return last.output && len(group) <= maxUpdateLinks &&
		slices.ContainsFunc(group, func(in *instruction) bool { return slices.ContainsFunc(in.reads, isOld) })
}

func (p *program) newUpdate(group []*instruction) *update {
	all := &instruction{chain: &kernel.Chain{}}
	for _, in := range group {
		link, length, _ := p.linkOf(in)
		all.chain.Length = length
		all.extend(in, link)
	}
	lastRead := p.finishChain(all)
	slices.Sort(all.reads)
	u := &update{nodes: all.nodes, chain: all.chain, inputs: slices.Compact(all.reads), outputs: all.writes}
	for _, written := range u.outputs {
		p.storages[written].output, p.storages[written].deferred = false, true
		u.donors = append(u.donors, p.rankDonors(u, written, all.overwrites[written], lastRead))
	}
	for _, read := range u.inputs {
		if s := &p.storages[read]; !s.external() {
			s.output = true
		}
	}
	u.renumber()
	return u
}

// rankDonors prefers what was read last, which is the output's own old value, and then an operand to a gradient.
func (p *program) rankDonors(u *update, written int, storages []int, lastRead map[int]int) (donors []int) {
	slices.SortFunc(storages, func(a, b int) int {
		return cmp.Or(cmp.Compare(lastRead[b], lastRead[a]), cmp.Compare(p.storages[b].operand, p.storages[a].operand), cmp.Compare(a, b))
	})
	for _, s := range slices.Compact(storages) {
		if p.storages[s].size == p.storages[written].size && p.storages[s].constant == nil {
			donors = append(donors, slices.Index(u.inputs, s))
		}
	}
	return donors
}

// renumber has the chain name the update's own arrays in place of storages.
func (u *update) renumber() {
	storages := slices.Concat(u.inputs, u.outputs)
	renumber := func(place *kernel.Place) {
		if place.Spacing != kernel.Temporary {
			place.Index = slices.Index(storages, place.Index)
		}
	}
	for i := range u.chain.Links {
		link := &u.chain.Links[i]
		renumber(&link.Result)
		for j := range link.Operands {
			renumber(&link.Operands[j])
		}
	}
}
