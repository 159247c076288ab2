package compile

import (
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
)

// skipJoins gives an op that takes rows in any number of parts those of the members, in place of their all-gather.
func (p *Program) skipJoins() {
	readers, dropped := p.soleReaders(), map[*Instruction]*Instruction{}
	for _, join := range p.instructions {
		if !join.Record.Gathers || join.Member != Everyone {
			continue
		}
		in := readers[join.Writes[0]]
		if in == nil || in.Record.Rows != catalog.NamesRows || in.Member != Everyone || in.Reads[0] == join.Writes[0] {
			continue
		}
		at := slices.Index(in.Reads, join.Writes[0])
		if len(p.Types[join.In[0]].Shape()) > 0 && p.Types[in.In[at]].Fits(p.Types[join.Out[0]]) {
			in.In, in.Reads = slices.Replace(in.In, at, at+1, join.In...), slices.Replace(in.Reads, at, at+1, join.Reads...)
			dropped[join] = nil
		}
	}
	p.replace(dropped)
}
