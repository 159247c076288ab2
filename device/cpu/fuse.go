package cpu

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// soleReaders returns, for each storage that only one instruction needs, that instruction.
func (p *program) soleReaders() map[int]*instruction {
	readers := map[int]*instruction{}
	for _, in := range p.instructions {
		for _, s := range in.reads {
			if p.storages[s].readers == 1 && !p.storages[s].output {
				readers[s] = in
			}
		}
	}
	return readers
}

// fuseEpilogues has a product or a convolution add its bias and apply its ReLU while each tile is still in registers.
func (p *program) fuseEpilogues() {
	readers, absorbed := p.soleReaders(), map[*instruction]bool{}
	for _, product := range p.instructions {
		if product.record.Product == nil || absorbed[product] || len(product.nodes) > 1 {
			continue
		}
		result := p.graph.Type(product.out[0]).Shape()
		fused, last, relu := *product, product, false
		absorb := func(next *instruction) {
			fused.nodes, fused.writes = append(fused.nodes, next.nodes...), next.writes
			absorbed[last], last = true, next
		}
		if add := readers[last.writes[0]]; add != nil && add.is(kernel.Add) && len(add.nodes) == 1 {
			bias := 1 - slices.Index(add.reads, last.writes[0])
			if sum := p.graph.Type(add.out[0]).Shape(); sum.Equal(result) && p.graph.Type(add.in[1-bias]).Shape().Equal(result) &&
				p.graph.Type(add.in[bias]).Shape().Equal(result[len(result)-1:]) {
				fused.in, fused.reads = append(slices.Clone(fused.in), add.in[bias]), append(slices.Clone(fused.reads), add.reads[bias])
				absorb(add)
			}
		}
		if next := readers[last.writes[0]]; next != nil && next.is(kernel.Relu) && p.graph.Type(next.out[0]).Shape().Equal(result) {
			relu = true
			absorb(next)
		}
		if last != product {
			fused.out, fused.kernel = last.out, withEpilogue(product.record.Product, relu)
			*last = fused // in the last one's place, where the bias is ready
		}
	}
	p.instructions = slices.DeleteFunc(p.instructions, func(in *instruction) bool { return absorbed[in] })
}

func withEpilogue(product catalog.Product, relu bool) customdevice.Kernel {
	return func(ctx context.Context, _ customdevice.Site, attrs customdevice.Attrs, in, out []*tensor.Tensor) error {
		epilogue := kernel.Epilogue{Relu: relu}
		if len(in) > 2 {
			epilogue.Bias = in[2]
		}
		return product(ctx, ir.Attrs(attrs), out[0], in[0], in[1], epilogue)
	}
}

// maxLinks bounds a chain, whose temporaries must fit the cache.
const maxLinks = 16

// fuseChains joins elementwise ops of one length. Any op between them that needs none of their results goes first.
func (p *program) fuseChains() {
	var order []*instruction
	var open *instruction
	ahead := map[int]bool{} // what has gone first
	closeChain := func() {
		if open != nil {
			p.finishChain(open)
			order, open = append(order, open), nil
		}
		clear(ahead)
	}
	for _, in := range p.instructions {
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
		hoards := slices.ContainsFunc(link.Operands, func(o kernel.Place) bool { return o.Layout == kernel.Whole && ahead[o.Index] })
		if open == nil || hoards || open.chain.Length != length || len(open.nodes) == maxLinks || cmp.Or(period, open.chain.Period) != cmp.Or(open.chain.Period, period) {
			closeChain()
			open = &instruction{chain: &kernel.Chain{Length: length}}
		}
		open.chain.Links, open.chain.Period = append(open.chain.Links, link), cmp.Or(period, open.chain.Period)
		open.nodes, open.reads, open.writes = append(open.nodes, in.nodes...), append(open.reads, in.reads...), append(open.writes, in.writes...)
	}
	closeChain()
	p.instructions = order
}

// linkOf returns a length of 0 for an instruction that cannot be in a chain, or gains nothing there.
func (p *program) linkOf(in *instruction) (link kernel.Link, length, period int) {
	if in.record.Loop == nil {
		return link, 0, 0
	}
	result := p.graph.Type(in.out[0])
	op, length := *in.record.Loop, result.Shape().Len()
	if op.MayFail(result.DType) || length < 2 {
		return link, 0, 0
	}
	link = kernel.Link{Op: op, Result: kernel.Place{Index: in.writes[0], DType: result.DType}}
	for i, v := range in.in {
		t := p.graph.Type(v)
		place, own := kernel.Place{Index: in.reads[i], DType: t.DType}, t.Shape().Len()
		switch {
		case own == length:
		case own == 1:
			place.Layout = kernel.Single
		case own <= kernel.MaxPeriod && isTail(t.Shape(), result.Shape()) && cmp.Or(period, own) == own:
			place.Layout, period = kernel.Repeating, own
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

// finishChain turns the results that only the chain reads into temporaries.
func (p *program) finishChain(in *instruction) {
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
				link.Operands[j].Layout, link.Operands[j].Index = kernel.Temporary, temporary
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
			link.Result.Layout, link.Result.Index = kernel.Temporary, temporaryOf[result]
		}
		spare = append(spare, done...)
	}
	in.reads = slices.DeleteFunc(in.reads, func(s int) bool { return slices.Contains(in.writes, s) })
	in.writes = slices.DeleteFunc(in.writes, func(s int) bool { _, written := writtenAt[s]; return !written })
	in.overwrites = map[int][]int{}
	for written, at := range writtenAt {
		in.overwrites[written] = slices.DeleteFunc(slices.Clone(in.reads), func(read int) bool {
			return lastRead[read] > at || p.graph.Type(p.storages[read].value).Shape().Len() != in.chain.Length
		})
	}
}
