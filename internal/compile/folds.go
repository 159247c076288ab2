package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// maxFoldLinks bounds the ops that are put off until a reduction, and whose operands must live until then.
const maxFoldLinks = 4

// fuseFolds has a reduction to one element take in the elementwise ops before it, so that their results are never whole. A
// gradient's norm then only reads the gradient.
func (p *Program) fuseFolds() {
	makers, replaced := map[int]*Instruction{}, map[*Instruction]*Instruction{}
	for _, in := range p.instructions {
		if in.Record.Folds != nil && p.Types[in.Out[0]].Shape().Len() == 1 && p.bytesOf(in.Reads) >= LargeBytes {
			p.fuseFold(in, makers, replaced)
		}
		for _, s := range in.Writes {
			makers[s] = in
		}
	}
	p.replace(replaced)
}

func (p *Program) fuseFold(fold *Instruction, makers map[int]*Instruction, replaced map[*Instruction]*Instruction) {
	length := p.Types[fold.In[0]].Shape().Len()
	var feeders []*Instruction // each before those that it reads
	reads := map[int]int{}     // by the fold and the feeders
	for unseen := slices.Clone(fold.Reads); len(unseen) > 0 && len(feeders) < maxFoldLinks; unseen = unseen[1:] {
		s := unseen[0]
		reads[s]++
		in := makers[s]
		if in == nil || in.Member != fold.Member || reads[s] < p.Storages[s].Readers || p.Storages[s].Output {
			continue
		}
		if _, own, period := p.linkOf(in); own == length && period == 0 {
			feeders, unseen = append(feeders, in), append(unseen, in.Reads...)
		}
	}
	if len(feeders) == 0 {
		return
	}
	fused := &Instruction{Record: fold.Record, Member: fold.Member, Chain: &kernel.Chain{Length: length}}
	for _, in := range slices.Backward(feeders) {
		link, _, _ := p.linkOf(in)
		fused.extend(in, link)
		replaced[in] = nil
	}
	p.Storages[fold.Reads[0]].Readers = 0 // which makes it a temporary
	p.finishChain(fused)
	fused.Nodes, fused.Writes = append(fused.Nodes, fold.Nodes...), fold.Writes
	replaced[fold] = fused
}
