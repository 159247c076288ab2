package compile

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// An Update is the end of a program that turns large variables into their next values, whole or by rows: an optimizer's
// work on one parameter and its state. A call does not run it. It returns a [pending] one, which runs when a result is
// first needed. By then the step has committed, the old values are no one else's, and the new ones can take their memory.
type Update struct {
	Nodes   []int
	Member  int
	Chain   *kernel.Chain     // its arrays are the inputs, and then the outputs
	Rows    *kernel.RowUpdate // in place of a chain, with the same arrays
	Inputs  []int             // storages
	Outputs []int             // storages, in the order in which they are written
	Donors  [][]int           // by output: the inputs that it may overwrite, the best first
}

// Run stops when ctx ends.
func (u *Update) Run(ctx context.Context, arrays [][]byte) error {
	if u.Rows != nil {
		return u.Rows.Run(ctx, arrays)
	}
	return u.Chain.Run(ctx, arrays)
}

// maxUpdateLinks bounds an update, whose links each take a little of the cache.
const maxUpdateLinks = 64

// deferUpdates takes the updates out of the instructions.
func (p *Program) deferUpdates() {
	replaced := map[*Instruction]*Instruction{}
	for _, group := range connected(p.tail()) {
		if !p.changesState(group) {
			continue
		}
		p.Updates = append(p.Updates, p.newUpdate(group))
		for _, in := range group {
			replaced[in] = nil
		}
	}
	p.replace(replaced)
}

// tail returns the large elementwise instructions that lead to nothing but next values of variables.
func (p *Program) tail() (tail []*Instruction) {
	reads := map[int]int{} // by the tail
	for _, in := range slices.Backward(p.deferrable()) {
		written := in.Writes[0]
		if s := &p.Storages[written]; reads[written] < s.Readers || s.Output && !s.assigned {
			continue
		}
		tail = append(tail, in)
		for _, s := range in.Reads {
			if p.Storages[s].Member == in.Member { // what all members need cannot wait for one
				reads[s]++
			}
		}
	}
	slices.Reverse(tail)
	return tail
}

// deferrable returns the large elementwise instructions that follow from at most one large value that the call makes
// otherwise, such as a gradient. That one has to outlive the call, as all terms of a long sum must not.
func (p *Program) deferrable() (found []*Instruction) {
	sources := map[int][]int{} // of each result that has been found: that one value, if any
	for _, in := range p.instructions {
		link, length, period := p.linkOf(in)
		if length == 0 || period != 0 || p.bytesOf(in.Writes) < LargeBytes {
			continue
		}
		var own []int
		for _, place := range link.Operands {
			inherited, derived := sources[place.Index]
			switch s := &p.Storages[place.Index]; {
			case place.Spacing != kernel.Whole:
			case derived:
				own = append(own, inherited...)
			case !s.Input() && s.Constant == nil:
				own = append(own, place.Index)
			}
		}
		own = slices.Compact(own)
		if len(own) <= 1 {
			found, sources[in.Writes[0]] = append(found, in), own
		}
	}
	return found
}

// connected groups instructions with those whose results they read, and keeps their order.
func connected(instructions []*Instruction) (groups [][]*Instruction) {
	parents, makers := make([]int, len(instructions)), map[int]int{}
	root := func(i int) int {
		for parents[i] != i {
			parents[i], i = parents[parents[i]], parents[i]
		}
		return i
	}
	for i, in := range instructions {
		parents[i], makers[in.Writes[0]] = i, i
		for _, s := range in.Reads {
			if maker, ok := makers[s]; ok {
				parents[root(maker)] = i
			}
		}
	}
	groups = make([][]*Instruction, len(instructions))
	for i, in := range instructions {
		groups[root(i)] = append(groups[root(i)], in)
	}
	return slices.DeleteFunc(groups, func(group []*Instruction) bool { return group == nil })
}

// changesState reports whether a group of the tail makes a variable's next value from an operand whose place it can take.
func (p *Program) changesState(group []*Instruction) bool {
	last := &p.Storages[group[len(group)-1].Writes[0]]
	isOld := func(s int) bool { return p.Storages[s].Input() && p.Storages[s].Size == last.Size }
	return last.Output && len(group) <= maxUpdateLinks &&
		slices.ContainsFunc(group, func(in *Instruction) bool { return slices.ContainsFunc(in.Reads, isOld) })
}

func (p *Program) newUpdate(group []*Instruction) *Update {
	all := &Instruction{Chain: &kernel.Chain{}}
	for _, in := range group {
		link, length, _ := p.linkOf(in)
		all.Chain.Length = length
		all.extend(in, link)
	}
	lastRead := p.finishChain(all)
	slices.Sort(all.Reads)
	u := &Update{Nodes: all.Nodes, Member: group[0].Member, Chain: all.Chain, Inputs: slices.Compact(all.Reads), Outputs: all.Writes}
	for _, written := range u.Outputs {
		u.Donors = append(u.Donors, p.rankDonors(u, written, all.overwrites[written], lastRead))
	}
	p.putOff(u)
	u.renumber()
	return u
}

// putOff has an update's inputs outlive the call, which does not make its outputs.
func (p *Program) putOff(u *Update) {
	for _, written := range u.Outputs {
		p.Storages[written].Output, p.Storages[written].Deferred = false, true
	}
	for _, read := range u.Inputs {
		if s := &p.Storages[read]; !s.external() {
			s.Output = true
		}
	}
}

// rankDonors prefers what was read last, which is the output's own old value, and then an operand to a gradient.
func (p *Program) rankDonors(u *Update, written int, storages []int, lastRead map[int]int) (donors []int) {
	slices.SortFunc(storages, func(a, b int) int {
		return cmp.Or(cmp.Compare(lastRead[b], lastRead[a]), cmp.Compare(p.Storages[b].Operand, p.Storages[a].Operand), cmp.Compare(a, b))
	})
	for _, s := range slices.Compact(storages) {
		if p.Storages[s].Size == p.Storages[written].Size && p.Storages[s].Constant == nil {
			donors = append(donors, slices.Index(u.Inputs, s))
		}
	}
	return donors
}

// renumber has the chain name the update's own arrays in place of storages.
func (u *Update) renumber() {
	storages := slices.Concat(u.Inputs, u.Outputs)
	renumber := func(place *kernel.Place) {
		if place.Spacing != kernel.Temporary {
			place.Index = slices.Index(storages, place.Index)
		}
	}
	for i := range u.Chain.Links {
		link := &u.Chain.Links[i]
		renumber(&link.Result)
		for j := range link.Operands {
			renumber(&link.Operands[j])
		}
	}
}
