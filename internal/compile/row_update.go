package compile

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// deferRowUpdates takes out of the instructions those that give a large variable new rows. Where no row is named twice, it also
// takes the elementwise ops that compute the rows and the reads of the old ones, so that all is done in one visit to each.
func (p *Program) deferRowUpdates() {
	makers, replaced := map[int]*Instruction{}, map[*Instruction]*Instruction{}
	var groups [][]*Instruction // each of tables that have one shape, and the same indices
	for _, in := range p.instructions {
		for _, s := range in.Writes {
			makers[s] = in
		}
		if !p.changesRows(in) {
			continue
		}
		if i := slices.IndexFunc(groups, func(g []*Instruction) bool { return p.sameRows(g[0], in) }); i >= 0 {
			groups[i] = append(groups[i], in)
		} else {
			groups = append(groups, []*Instruction{in})
		}
	}
	for _, puts := range groups {
		var feeders []*Instruction
		distinct := p.isDistinct(puts[0].Reads[1], makers)
		if distinct {
			feeders = p.feedersOf(puts)
		}
		p.Updates = append(p.Updates, p.newRowUpdate(puts, feeders, distinct))
		for _, in := range slices.Concat(puts, feeders) {
			replaced[in] = nil
		}
	}
	p.replace(replaced)
}

func (p *Program) changesRows(in *Instruction) bool {
	if in.Record.Rows != catalog.PutsRows {
		return false
	}
	next := &p.Storages[in.Writes[0]]
	return p.Storages[in.Reads[0]].Input() && next.assigned && next.Output && next.Readers == 0 && next.Size >= LargeBytes
}

func (p *Program) sameRows(a, b *Instruction) bool {
	return a.Member == b.Member && a.Reads[1] == b.Reads[1] && p.Types[a.In[0]].Shape().Equal(p.Types[b.In[0]].Shape())
}

// isDistinct reports whether some indices are known to name no row twice. They may have been shifted to those of a shard.
func (p *Program) isDistinct(indices int, makers map[int]*Instruction) bool {
	in := makers[indices]
	if in != nil && in.is(kernel.Sub) && p.Types[in.In[1]].Shape().Len() == 1 {
		indices = in.Reads[0]
		in = makers[indices]
	}
	return in != nil && in.Record.Rows == catalog.NamesRows && indices == in.Writes[len(in.Writes)-1]
}

// feedersOf returns, in order, the instructions that work row by row and lead to nothing but some puts.
func (p *Program) feedersOf(puts []*Instruction) (feeders []*Instruction) {
	first, reads := puts[0], map[int]int{}
	for _, in := range puts {
		reads[in.Reads[2]]++
	}
	for _, in := range slices.Backward(p.instructions) {
		if len(in.Writes) != 1 || in.Member != first.Member || reads[in.Writes[0]] == 0 {
			continue
		}
		if s := &p.Storages[in.Writes[0]]; s.Output || reads[in.Writes[0]] < s.Readers {
			continue
		}
		_, length, period := p.linkOf(in)
		switch elements := p.Types[first.In[2]].Shape().Len(); {
		case in.Record.Rows == catalog.PicksRows && p.sameRows(first, in) && p.Storages[in.Reads[0]].Input():
			feeders = append(feeders, in)
		case length > 0 && length == elements && period == 0 && len(feeders) < maxUpdateLinks:
			feeders = append(feeders, in)
			for _, s := range in.Reads {
				reads[s]++
			}
		}
	}
	slices.Reverse(feeders)
	return feeders
}

// A rowPlan is a row update that is being put together.
type rowPlan struct {
	*Update
	operands map[int]int // by storage: its place among the kernel's
}

func (r rowPlan) input(storage int) int {
	if !slices.Contains(r.Inputs, storage) {
		r.Inputs = append(r.Inputs, storage)
	}
	return slices.Index(r.Inputs, storage)
}

// operand returns the place of a storage among the kernel's operands. One that is new has its elements in the given input.
func (r rowPlan) operand(storage int, dtype tensor.DType, source kernel.RowSource, input int) int {
	if _, known := r.operands[storage]; !known {
		o := kernel.RowOperand{Source: source, DType: dtype}
		if source != kernel.Computed {
			o.Array = r.input(input)
		}
		r.operands[storage], r.Rows.Operands = len(r.Rows.Operands), append(r.Rows.Operands, o)
	}
	return r.operands[storage]
}

// renumber has a place of the chain name an operand, and not a storage.
func (r rowPlan) renumber(place *kernel.Place, source kernel.RowSource) {
	if place.Spacing == kernel.Single {
		source = kernel.Scalar
	}
	if place.Spacing != kernel.Temporary {
		place.Index = r.operand(place.Index, place.DType, source, place.Index)
	}
}

// donorsFor returns the put's table, unless the update reads that elsewhere than in the rows that it is writing.
func (r rowPlan) donorsFor(put kernel.Put) []int {
	readsElsewhere := func(o kernel.RowOperand) bool {
		return o.Array == put.Table && (o.Source == kernel.InTurn || o.Source == kernel.Scalar)
	}
	if put.Table == r.Rows.Indices || slices.ContainsFunc(r.Rows.Operands, readsElsewhere) {
		return nil
	}
	return []int{put.Table}
}

func (p *Program) newRowUpdate(puts, feeders []*Instruction, distinct bool) *Update {
	shape := p.Types[puts[0].In[0]].Shape()
	rows := &kernel.RowUpdate{Rows: shape[0], Width: shape[1:].Len(), Distinct: distinct}
	r, links := rowPlan{&Update{Member: puts[0].Member, Rows: rows}, map[int]int{}}, &Instruction{Chain: &rows.Chain}
	rows.Indices = r.input(puts[0].Reads[1])
	for _, in := range feeders {
		r.Nodes = append(r.Nodes, in.Nodes...)
		if link, length, _ := p.linkOf(in); length > 0 {
			links.extend(in, link)
		} else {
			r.operand(in.Writes[0], p.Types[in.Out[0]].DType, kernel.AtIndex, in.Reads[0])
		}
	}
	p.finishChain(links)
	for i := range rows.Chain.Links {
		link := &rows.Chain.Links[i]
		for j := range link.Operands {
			r.renumber(&link.Operands[j], kernel.InTurn)
		}
		r.renumber(&link.Result, kernel.Computed)
	}
	for _, in := range puts {
		put := kernel.Put{Table: r.input(in.Reads[0]), Operand: r.operand(in.Reads[2], p.Types[in.In[2]].DType, kernel.InTurn, in.Reads[2])}
		rows.Puts, r.Nodes = append(rows.Puts, put), append(r.Nodes, in.Nodes...)
		r.Outputs = append(r.Outputs, in.Writes[0])
	}
	for i, put := range rows.Puts {
		rows.Puts[i].Result, r.Donors = len(r.Inputs)+i, append(r.Donors, r.donorsFor(put))
	}
	p.putOff(r.Update)
	return r.Update
}

// LoneRowUpdate returns the update that stands for one PutRows outside any graph. Its inputs are the op's operands.
func LoneRowUpdate(table customdevice.Type) *Update {
	return &Update{Rows: kernel.PutRows(table.DType, table.Shape()), Inputs: []int{0, 1, 2}, Outputs: []int{3}, Donors: [][]int{{0}}}
}
