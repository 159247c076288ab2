package cpu

import (
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// maxFoldLinks bounds the ops that are put off until a reduction, and whose operands must live until then.
const maxFoldLinks = 4

// fuseFolds has a reduction to one element take in the elementwise ops before it, so that their results are never whole. A
// gradient's norm then only reads the gradient.
func (p *program) fuseFolds() {
	makers, replaced := map[int]*instruction{}, map[*instruction]*instruction{}
	for _, in := range p.instructions {
		if in.record.Folds != nil && p.types[in.out[0]].Shape().Len() == 1 && p.bytesOf(in.reads) >= largeBytes {
			p.fuseFold(in, makers, replaced)
		}
		for _, s := range in.writes {
			makers[s] = in
		}
	}
	p.replace(replaced)
}

func (p *program) fuseFold(fold *instruction, makers map[int]*instruction, replaced map[*instruction]*instruction) {
	length := p.types[fold.in[0]].Shape().Len()
	var feeders []*instruction // each before those that it reads
	reads := map[int]int{}     // by the fold and the feeders
	for unseen := slices.Clone(fold.reads); len(unseen) > 0 && len(feeders) < maxFoldLinks; unseen = unseen[1:] {
		s := unseen[0]
		reads[s]++
		in := makers[s]
		if in == nil || in.member != fold.member || reads[s] < p.storages[s].readers || p.storages[s].output {
			continue
		}
		if _, own, period := p.linkOf(in); own == length && period == 0 {
			feeders, unseen = append(feeders, in), append(unseen, in.reads...)
		}
	}
	if len(feeders) == 0 {
		return
	}
	fused := &instruction{record: fold.record, member: fold.member, chain: &kernel.Chain{Length: length}}
	for _, in := range slices.Backward(feeders) {
		link, _, _ := p.linkOf(in)
		fused.extend(in, link)
		replaced[in] = nil
	}
	p.storages[fold.reads[0]].readers = 0 // which makes it a temporary
	p.finishChain(fused)
	fused.nodes, fused.writes = append(fused.nodes, fold.nodes...), fold.writes
	replaced[fold] = fused
}
