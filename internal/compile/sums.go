package compile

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

// A Summand is one operand of such an all-reduce.
type Summand struct {
	Terms  []Slot // by member
	Total  Slot
	finite Slot // a scalar that is finite if all of the total is, or -1 if nobody asks
}

// bindSums derives an all-reduce's operands, results and kernel from its summands. The results are the totals, and then
// the scalars that somebody asks for.
func (p *Program) bindSums(in *Instruction) {
	in.In, in.Out, in.Reads, in.Writes = nil, nil, nil, nil
	var checked []int
	for _, s := range in.Sums {
		in.In, in.Out = append(in.In, s.Terms...), append(in.Out, s.Total)
	}
	for i, s := range in.Sums {
		if s.finite >= 0 {
			checked, in.Out = append(checked, i), append(in.Out, s.finite)
		}
	}
	in.Reads, in.Writes = p.storagesOf(in.In), p.storagesOf(in.Out)
	reduction, count := in.Record.Combines(ir.Attrs(in.Attrs)), len(in.Sums)
	in.Kernel = func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, terms, out []*tensor.Tensor) error {
		finite, err := ccl.Combine(ctx, ccl.Reduction(reduction), out[:count], terms, len(checked) > 0)
		for i, summand := range checked {
			kernel.MarkFinite(out[count+i], finite[summand])
		}
		return err
	}
}

func (p *Program) storagesOf(slots []Slot) (storages []int) {
	for _, v := range slots {
		storages = append(storages, p.StorageOf[v])
	}
	return storages
}

// fuseSums has the all-reduces do more while their results are in the cache.
func (p *Program) fuseSums() {
	p.checkWhileSumming()
	makers, replaced := map[int]*Instruction{}, map[*Instruction]*Instruction{}
	for _, in := range p.instructions {
		if len(in.Sums) > 0 && in.Record.Combines(ir.Attrs(in.Attrs)) == collective.Sum {
			in.Sums = slices.DeleteFunc(in.Sums, func(s Summand) bool { return p.sumWhileMultiplying(s, makers, replaced) })
			p.bindSums(in)
			if len(in.Sums) == 0 {
				replaced[in] = nil
			}
		}
		for _, s := range in.Writes {
			makers[s] = in
		}
	}
	p.replace(replaced)
}

// checkWhileSumming gives a finite check one scalar in place of each total.
func (p *Program) checkWhileSumming() {
	summands := map[int]*Summand{}
	for _, in := range p.instructions {
		for i := range in.Sums {
			summands[p.StorageOf[in.Sums[i].Total]] = &in.Sums[i]
		}
		for i := 0; in.Record.ChecksFinite && i < len(in.In); i++ {
			s := summands[in.Reads[i]]
			if s == nil {
				continue
			}
			if s.finite < 0 {
				s.finite = p.newStorage(customdevice.NewType(p.Types[s.Total].DType, nil), Everyone)
			}
			p.Under(s.Total).Readers--
			p.Under(s.finite).Readers++
			in.In[i], in.Reads[i] = s.finite, p.StorageOf[s.finite]
		}
	}
	for _, in := range p.instructions {
		if len(in.Sums) > 0 {
			p.bindSums(in)
		}
	}
}

// sumWhileMultiplying reports whether a summand's terms are products that nothing else needs, as a weight's gradients
// are. If so it replaces them by one instruction that adds them up block by block, so that none is ever whole.
func (p *Program) sumWhileMultiplying(s Summand, makers map[int]*Instruction, replaced map[*Instruction]*Instruction) bool {
	fused := &Instruction{Member: Everyone, Out: []Slot{s.Total}, Product: &Product{Sum: true}}
	var each []*Instruction
	for member, term := range s.Terms {
		in, own := makers[p.StorageOf[term]], p.Under(term)
		if in == nil || in.Product == nil || in.Member != member || len(in.Nodes) > 1 || own.Readers > 1 || own.Output {
			return false
		}
		if t := p.Types[in.Out[0]]; len(t.Shape()) != 2 || !t.DType.IsFloat() || !t.Fits(p.Types[s.Total]) ||
			!outweighs(t.DType, t.Shape(), in.Product.Factors[0].Shape, in.Product.Factors[1].Shape) {
			return false
		}
		each = append(each, in)
	}
	for _, in := range each {
		fused.In, fused.Reads = append(fused.In, in.In...), append(fused.Reads, in.Reads...)
		fused.Product.Factors = append(fused.Product.Factors, in.Product.Factors...)
		replaced[in] = nil
	}
	if s.finite >= 0 {
		fused.Out = append(fused.Out, s.finite)
	}
	last := each[len(each)-1]
	fused.Nodes, fused.Record, fused.Writes = last.Nodes, last.Record, p.storagesOf(fused.Out)
	replaced[last] = fused
	return true
}
