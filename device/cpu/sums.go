package cpu

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// An all-reduce among the members of a union is a kernel like any other: it reads their operands where they lie, and
// writes one result. It follows the tree of the collective, and so gives its bits.

// A summand is one operand of such an all-reduce.
type summand struct {
	terms  []slot // by member
	total  slot
	finite slot // a scalar that is finite if all of the total is, or -1 if nobody asks
}

// bindSums derives an all-reduce's operands, results and kernel from its summands. The results are the totals, and then
// the scalars that somebody asks for.
func (p *program) bindSums(in *instruction) {
	in.in, in.out, in.reads, in.writes = nil, nil, nil, nil
	var checked []int
	for _, s := range in.sums {
		in.in, in.out = append(in.in, s.terms...), append(in.out, s.total)
	}
	for i, s := range in.sums {
		if s.finite >= 0 {
			checked, in.out = append(checked, i), append(in.out, s.finite)
		}
	}
	in.reads, in.writes = p.storagesOf(in.in), p.storagesOf(in.out)
	reduction, count := in.record.Combines(ir.Attrs(in.attrs)), len(in.sums)
	in.kernel = func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, terms, out []*tensor.Tensor) error {
		finite, err := ccl.Combine(ctx, ccl.Reduction(reduction), out[:count], terms, len(checked) > 0)
		for i, summand := range checked {
			kernel.MarkFinite(out[count+i], finite[summand])
		}
		return err
	}
}

func (p *program) storagesOf(slots []slot) (storages []int) {
	for _, v := range slots {
		storages = append(storages, p.storageOf[v])
	}
	return storages
}

// fuseSums has the all-reduces do more while their results are in the cache.
func (p *program) fuseSums() {
	p.checkWhileSumming()
	makers, replaced := map[int]*instruction{}, map[*instruction]*instruction{}
	for _, in := range p.instructions {
		if len(in.sums) > 0 && in.record.Combines(ir.Attrs(in.attrs)) == collective.Sum {
			in.sums = slices.DeleteFunc(in.sums, func(s summand) bool { return p.sumWhileMultiplying(s, makers, replaced) })
			p.bindSums(in)
			if len(in.sums) == 0 {
				replaced[in] = nil
			}
		}
		for _, s := range in.writes {
			makers[s] = in
		}
	}
	p.replace(replaced)
}

// checkWhileSumming gives a finite check one scalar in place of each total.
func (p *program) checkWhileSumming() {
	summands := map[int]*summand{}
	for _, in := range p.instructions {
		for i := range in.sums {
			summands[p.storageOf[in.sums[i].total]] = &in.sums[i]
		}
		for i := 0; in.record.ChecksFinite && i < len(in.in); i++ {
			s := summands[in.reads[i]]
			if s == nil {
				continue
			}
			if s.finite < 0 {
				s.finite = p.newStorage(customdevice.NewType(p.types[s.total].DType, nil), everyone)
			}
			p.under(s.total).readers--
			p.under(s.finite).readers++
			in.in[i], in.reads[i] = s.finite, p.storageOf[s.finite]
		}
	}
	for _, in := range p.instructions {
		if len(in.sums) > 0 {
			p.bindSums(in)
		}
	}
}

// sumWhileMultiplying reports whether a summand's terms are products that nothing else needs, as a weight's gradients
// are. If so it replaces them by one instruction that adds them up block by block, so that none is ever whole.
func (p *program) sumWhileMultiplying(s summand, makers map[int]*instruction, replaced map[*instruction]*instruction) bool {
	fused := &instruction{member: everyone, out: []slot{s.total}, product: &product{sum: true}}
	var each []*instruction
	for member, term := range s.terms {
		in, own := makers[p.storageOf[term]], p.under(term)
		if in == nil || in.product == nil || in.member != member || len(in.nodes) > 1 || own.readers > 1 || own.output {
			return false
		}
		if t := p.types[in.out[0]]; len(t.Shape()) != 2 || !t.DType.IsFloat() || !t.Fits(p.types[s.total]) ||
			!outweighs(t.DType, t.Shape(), in.product.factors[0].Shape, in.product.factors[1].Shape) {
			return false
		}
		each = append(each, in)
	}
	for _, in := range each {
		fused.in, fused.reads = append(fused.in, in.in...), append(fused.reads, in.reads...)
		fused.product.factors = append(fused.product.factors, in.product.factors...)
		replaced[in] = nil
	}
	if s.finite >= 0 {
		fused.out = append(fused.out, s.finite)
	}
	last := each[len(each)-1]
	fused.nodes, fused.record, fused.writes = last.nodes, last.record, p.storagesOf(fused.out)
	replaced[last] = fused
	return true
}
