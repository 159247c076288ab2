package cpu

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// maxLinks bounds a chain, whose temporaries must fit the cache.
const maxLinks = 16

// fuseChains joins elementwise ops of one length. Any op between them that needs none of their results goes first.
func (p *program) fuseChains(sequence []*instruction) (order []*instruction) {
	var open *instruction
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
		follows := open != nil && slices.ContainsFunc(in.reads, func(s int) bool { return slices.Contains(open.writes, s) })
		if length == 0 {
			if follows {
				closeChain()
			}
			for _, s := range in.writes {
				ahead[s] = true
			}
			order = append(order, in)
			continue
		}
		// Taking in one large operand after another, as a running sum does, would keep them all alive at once.
		hoards := slices.ContainsFunc(link.Operands, func(o kernel.Place) bool { return o.Spacing == kernel.Whole && ahead[o.Index] })
		if open == nil || hoards || open.chain.Length != length || len(open.nodes) == maxLinks || cmp.Or(period, open.chain.Period) != cmp.Or(open.chain.Period, period) {
			closeChain()
			open = &instruction{chain: &kernel.Chain{Length: length}}
		}
		open.chain.Period = cmp.Or(period, open.chain.Period)
		open.extend(in, link)
	}
	closeChain()
	return order
}

// extend adds an instruction to a chain.
func (in *instruction) extend(next *instruction, link kernel.Link) {
	in.chain.Links = append(in.chain.Links, link)
	in.nodes, in.reads, in.writes = append(in.nodes, next.nodes...), append(in.reads, next.reads...), append(in.writes, next.writes...)
}

// linkOf returns a length of 0 for an instruction that cannot be in a chain, or gains nothing there.
func (p *program) linkOf(in *instruction) (link kernel.Link, length, period int) {
	if in.record.Loop == nil {
		return link, 0, 0
	}
	result := p.types[in.out[0]]
	op, length := *in.record.Loop, result.Shape().Len()
	if op.MayFail(result.DType) || length < 2 {
		return link, 0, 0
	}
	link = kernel.Link{Op: op, Result: kernel.Place{Index: in.writes[0], DType: result.DType}}
	for i, v := range in.in {
		t := p.types[v]
		place, own := kernel.Place{Index: in.reads[i], DType: t.DType}, t.Shape().Len()
		switch {
		case own == length:
		case own == 1:
			place.Spacing = kernel.Single
		case own <= kernel.MaxPeriod && isTail(t.Shape(), result.Shape()) && cmp.Or(period, own) == own:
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
func (p *program) finishChain(in *instruction) map[int]int {
	links := in.chain.Links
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
		if s := p.storages[result]; s.output || s.readers > readsLeft[result] {
			writtenAt[result] = i
		} else {
			if len(spare) == 0 {
				spare, in.chain.Temporaries = append(spare, in.chain.Temporaries), in.chain.Temporaries+1
			}
			temporaryOf[result], spare = spare[len(spare)-1], spare[:len(spare)-1]
			link.Result.Spacing, link.Result.Index = kernel.Temporary, temporaryOf[result]
		}
		spare = append(spare, done...)
	}
	in.reads = slices.DeleteFunc(in.reads, func(s int) bool { return slices.Contains(in.writes, s) })
	in.writes = slices.DeleteFunc(in.writes, func(s int) bool { _, written := writtenAt[s]; return !written })
	in.overwrites = map[int][]int{}
	for written, at := range writtenAt {
		in.overwrites[written] = slices.DeleteFunc(slices.Clone(in.reads), func(read int) bool {
			return lastRead[read] > at || p.types[p.storages[read].slot].Shape().Len() != in.chain.Length
		})
	}
	return lastRead
}
