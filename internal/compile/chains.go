package compile

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// maxLinks bounds a chain, whose temporaries must fit the cache.
const maxLinks = 16

// maxPlaces bounds the operands and results of a chain on a GPU, which must fit the arguments of one kernel.
const maxPlaces = 56

func (p *Program) isFull(chain *Instruction) bool {
	if p.target.GPU {
		return len(chain.Reads)+len(chain.Writes) >= maxPlaces
	}
	return len(chain.Nodes) == maxLinks
}

// fuseChains joins elementwise ops of one length. Any op between them that needs none of their results goes first.
func (p *Program) fuseChains(sequence []*Instruction) (order []*Instruction) {
	var open *Instruction
	ahead := map[int]bool{} // what has gone first
	closeChain := func() {
		if open != nil {
			p.finishChain(open)
			order, open = append(order, open), nil
		}
		clear(ahead)
	}
	for _, in := range sequence {
		link, length, period := p.linkOf(in)
		follows := open != nil && slices.ContainsFunc(in.Reads, func(s int) bool { return slices.Contains(open.Writes, s) })
		if length == 0 {
			if follows {
				closeChain()
			}
			for _, s := range in.Writes {
				ahead[s] = true
			}
			order = append(order, in)
			continue
		}
		// Taking in one large operand after another, as a running sum does, would keep them all alive at once.
		hoards := slices.ContainsFunc(link.Operands, func(o kernel.Place) bool { return o.Spacing == kernel.Whole && ahead[o.Index] })
		if open == nil || hoards || open.Chain.Length != length || p.isFull(open) || cmp.Or(period, open.Chain.Period) != cmp.Or(open.Chain.Period, period) {
			closeChain()
			open = &Instruction{Chain: &kernel.Chain{Length: length}}
		}
		open.Chain.Period = cmp.Or(period, open.Chain.Period)
		open.extend(in, link)
	}
	closeChain()
	return order
}

// extend adds an instruction to a chain.
func (in *Instruction) extend(next *Instruction, link kernel.Link) {
	in.Chain.Links = append(in.Chain.Links, link)
	in.Nodes, in.Reads, in.Writes = append(in.Nodes, next.Nodes...), append(in.Reads, next.Reads...), append(in.Writes, next.Writes...)
}

// linkOf returns a length of 0 for an instruction that cannot be in a chain, or gains nothing there.
func (p *Program) linkOf(in *Instruction) (link kernel.Link, length, period int) {
	if in.Record.Loop == nil {
		return link, 0, 0
	}
	result := p.Types[in.Out[0]]
	op, length := *in.Record.Loop, result.Shape().Len()
	if op.MayFail(result.DType) || length < 2 {
		return link, 0, 0
	}
	link = kernel.Link{Op: op, Result: kernel.Place{Index: in.Writes[0], DType: result.DType}}
	for i, v := range in.In {
		t := p.Types[v]
		place, own := kernel.Place{Index: in.Reads[i], DType: t.DType}, t.Shape().Len()
		switch {
		case own == length:
		case own == 1:
			place.Spacing = kernel.Single
		case (own <= kernel.MaxPeriod || p.target.GPU) && isTail(t.Shape(), result.Shape()) && cmp.Or(period, own) == own:
			place.Spacing, period = kernel.Repeating, own
		default:
			return link, 0, 0
		}
		link.Operands = append(link.Operands, place)
	}
	return link, length, period
}

// isTail reports whether a shape broadcasts to the whole along leading axes only.
func isTail(shape, whole tensor.Shape) bool {
	for len(shape) > 0 && shape[0] == 1 {
		shape = shape[1:]
	}
	return shape.Equal(whole[len(whole)-len(shape):])
}

// finishChain turns the results that only the chain reads into temporaries. It returns the last link that reads each storage.
func (p *Program) finishChain(in *Instruction) map[int]int {
	links := in.Chain.Links
	readsLeft, lastRead := map[int]int{}, map[int]int{}
	for i, link := range links {
		for _, place := range link.Operands {
			readsLeft[place.Index]++
			lastRead[place.Index] = i
		}
	}
	temporaryOf, writtenAt := map[int]int{}, map[int]int{}
	var spare []int
	for i := range links {
		link := &links[i]
		var done []int
		for j, place := range link.Operands {
			if temporary, ok := temporaryOf[place.Index]; ok {
				link.Operands[j].Spacing, link.Operands[j].Index = kernel.Temporary, temporary
				if readsLeft[place.Index]--; readsLeft[place.Index] == 0 {
					done = append(done, temporary)
				}
			}
		}
		result := link.Result.Index
		if s := p.Storages[result]; s.Output || s.Readers > readsLeft[result] {
			writtenAt[result] = i
		} else {
			if len(spare) == 0 {
				spare, in.Chain.Temporaries = append(spare, in.Chain.Temporaries), in.Chain.Temporaries+1
			}
			temporaryOf[result], spare = spare[len(spare)-1], spare[:len(spare)-1]
			link.Result.Spacing, link.Result.Index = kernel.Temporary, temporaryOf[result]
		}
		spare = append(spare, done...)
	}
	in.Reads = slices.DeleteFunc(in.Reads, func(s int) bool { return slices.Contains(in.Writes, s) })
	in.Writes = slices.DeleteFunc(in.Writes, func(s int) bool { _, written := writtenAt[s]; return !written })
	in.overwrites = map[int][]int{}
	for written, at := range writtenAt {
		in.overwrites[written] = slices.DeleteFunc(slices.Clone(in.Reads), func(read int) bool {
			return lastRead[read] > at || p.Types[p.Storages[read].Slot].Shape().Len() != in.Chain.Length
		})
	}
	return lastRead
}
