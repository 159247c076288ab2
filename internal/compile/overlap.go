package compile

import "slices"

// An all-reduce that crosses a network goes on in the background, until an instruction needs its results. So a bucket of
// gradients travels while the backward pass makes the next.

// mostInFlight bounds the all-reduces that are under way, whose operands all take memory.
const mostInFlight = 3

// An overlap orders the instructions of a program around its all-reduces.
type overlap struct {
	order    []*Instruction
	inFlight []flight
	work     int                   // the bytes that the other instructions so far have touched
	direct   map[*Instruction]bool // the starts that have too little to hide behind, and so need no await
}

type flight struct {
	start    *Instruction
	isQueued bool // behind another
	work     int  // of the overlap, at its start
}

// overlapCollectives splits each all-reduce that has work to hide behind into an instruction that starts it, and one that
// awaits it. A member makes one call at a time, so they are awaited in order, and before anything else that may wait.
func (p *Program) overlapCollectives() {
	o := overlap{direct: map[*Instruction]bool{}}
	for i := 0; i < len(p.instructions); i++ {
		in := p.instructions[i]
		if in.Record.Combines == nil {
			o.await(o.neededBy(in))
			o.work += p.bytesOf(in.Reads) + p.bytesOf(in.Writes)
		} else {
			in = inBackground(p.instructions[i:][:p.Members])
			i += p.Members - 1
			o.await(o.neededBy(in))
			o.inFlight = append(o.inFlight, flight{in, len(o.inFlight) > 0, o.work})
		}
		o.order = append(o.order, in)
	}
	o.await(len(o.inFlight))
	p.instructions = nil
	for _, in := range o.order {
		if o.direct[in] {
			p.instructions = append(p.instructions, in.Background...)
		} else {
			p.instructions = append(p.instructions, in)
		}
	}
}

// neededBy returns how many flights must be over before an instruction.
func (o *overlap) neededBy(in *Instruction) (count int) {
	switch {
	case in.Background != nil:
		count = max(len(o.inFlight)+1-mostInFlight, 0)
	case in.Record.Collective || !in.Record.BuiltIn():
		return len(o.inFlight)
	}
	for i, f := range o.inFlight {
		if slices.ContainsFunc(in.Reads, func(s int) bool { return slices.Contains(f.start.Writes, s) }) {
			count = max(count, i+1)
		}
	}
	return count
}

func (o *overlap) await(count int) {
	for _, f := range o.inFlight[:count] {
		if !f.isQueued && o.work-f.work < LargeBytes {
			o.direct[f.start] = true
		} else {
			o.order = append(o.order, &Instruction{Nodes: f.start.Nodes, Record: f.start.Record, Member: Everyone, Awaits: f.start})
		}
	}
	o.inFlight = o.inFlight[count:]
}

// inBackground returns the instruction that starts each member's part in a collective.
func inBackground(each []*Instruction) *Instruction {
	start := &Instruction{Nodes: each[0].Nodes, Record: each[0].Record, Member: Everyone, Background: slices.Clone(each), overwrites: map[int][]int{}}
	for _, in := range each {
		start.In, start.Out = append(start.In, in.In...), append(start.Out, in.Out...)
		start.Reads, start.Writes = append(start.Reads, in.Reads...), append(start.Writes, in.Writes...)
		for written, reads := range in.overwrites {
			start.overwrites[written] = reads
		}
	}
	return start
}

// holdWhileInFlight has each await count as a use of all that its all-reduce touches, so that no other instruction gets
// that memory. An operand that is overwritten lives on as the result.
func (l *planner) holdWhileInFlight() {
	starts := map[*Instruction]int{}
	for i, in := range l.instructions {
		if in.Background != nil {
			starts[in] = i
		}
		start := in.Awaits
		if start == nil {
			continue
		}
		replaced := map[int]bool{}
		for _, written := range start.Writes {
			replaced[l.overwritable(starts[start], written)] = true
		}
		in.Reads = slices.DeleteFunc(slices.Concat(start.Reads, start.Writes), func(s int) bool { return replaced[s] })
		for _, s := range in.Reads {
			l.lastUse[s] = max(l.lastUse[s], i)
		}
	}
}
