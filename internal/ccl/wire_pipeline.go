package ccl

import "github.com/lockstep/lockstep/internal/even"

// windowBytes is about what a process has in flight in each stage of a pipeline.
const windowBytes = 4 << 20

// A pipeline is a large reduction. Each process combines one part of each operand from the terms of all, and sends the
// result to those who want it. For an all-reduce, each of p processes that has a whole subtree sends 2(p-1)/p of the data.
//
// The parts go in batches through three stages. While batch i of the terms is sent, batch i-1 is combined and its
// results sent, and the results for batch i-2 are stored.
type pipeline struct {
	*wireLink
	layout  *layout
	batches [][][]piece // by the process that combines them
	chunk   int         // the bytes of a batch, and the most of a piece

	// In an exchange, two processes both combine everything. That is as many bytes, in one round.
	isExchange bool
	sent       []Frame // the terms that an exchange has sent and not yet combined
}

// A piece is a stretch of an operand, whose terms and result each travel as one message.
type piece struct {
	of          *operand
	start, stop int
}

func (c piece) slice() operand { return c.of.slice(c.start, c.stop) }

func (w *wireLink) reduceInPipeline(operands []operand) {
	l := w.layout()
	p := &pipeline{wireLink: w, layout: l, batches: make([][][]piece, len(l.processes))}
	p.isExchange = len(l.processes) == 2 && l.widest == 1 && w.requests[0].Kind == AllReduce && !widens(l, operands)
	p.chunk = min(max(windowBytes/len(l.processes), 16<<10), MaxPayload) &^ 7
	if len(l.processes) < len(l.processOf) { // a message has several terms, or one with twice the bytes of the inputs
		p.chunk = min(p.chunk, MaxPayload/2/max(l.widest, 1)&^7)
	}
	rounds := 0
	for process := range l.processes {
		p.batches[process] = p.batchesOf(process, operands)
		rounds = max(rounds, len(p.batches[process]))
	}
	for i := 0; i < rounds+2 && w.err == nil; i++ {
		p.sendTerms(i)
		for _, c := range p.batch(l.own, i-1) {
			p.combinePiece(c.slice())
		}
		p.storeResults(i - 2)
	}
}

// widens reports whether most of the terms are larger than their results, which makes it cheaper to send those.
func widens(l *layout, operands []operand) bool {
	return len(l.processes) < len(l.processOf) && 2*payloadSize([]subtree{{members: 2}}, operands...) > 3*payloadSize([]subtree{{members: 1}}, operands...)
}

func (p *pipeline) batchesOf(process int, operands []operand) (batches [][]piece) {
	room := 0
	for i := range operands {
		start, stop := p.partOf(process, &operands[i])
		for ; start < stop; start += p.chunk {
			if room <= 0 {
				batches, room = append(batches, nil), p.chunk
			}
			c := piece{&operands[i], start, min(start+p.chunk, stop)}
			batches[len(batches)-1] = append(batches[len(batches)-1], c)
			room -= c.stop - c.start
		}
	}
	return batches
}

// partOf returns the bytes of an operand that a process combines.
func (p *pipeline) partOf(process int, o *operand) (start, stop int) {
	switch scatters := p.requests[0].Kind == ReduceScatter; {
	case p.isExchange || scatters && o.receiver == process:
		return 0, o.size()
	case scatters:
		return 0, 0
	}
	size := o.dtype.Size()
	return even.Start(o.size()/size, len(p.layout.processes), process) * size, even.Start(o.size()/size, len(p.layout.processes), process+1) * size
}

// batch is empty if the process has no such batch.
func (p *pipeline) batch(process, i int) []piece {
	if i < 0 || i >= len(p.batches[process]) {
		return nil
	}
	return p.batches[process][i]
}

// isSentTo reports whether a process gets the results that others combine.
func (p *pipeline) isSentTo(process int, o *operand) bool {
	return !p.isExchange && (o.receiver == everyone || o.receiver == process)
}

func (p *pipeline) sendTerms(i int) {
	for to := range p.otherProcesses(p.layout, 1) {
		for _, c := range p.batch(to, i) {
			payload := p.ownPayload(c.slice())
			p.send(p.layout.leaderOf(to), payload.Bytes)
			if p.isExchange {
				p.sent = append(p.sent, payload)
			} else {
				payload.Release()
			}
		}
	}
}

func (p *pipeline) combinePiece(o operand) {
	terms, held := p.receiveTerms(o)
	if len(o.outputs) == 0 { // the result is only passed on
		held = append(held, NewFrame(o.size()))
		o.outputs = [][]byte{held[len(held)-1].Bytes}
	}
	p.combine(o.dtype, terms, o.outputs, false)
	for to := range p.otherProcesses(p.layout, 1) {
		if p.isSentTo(to, &o) {
			p.send(p.layout.leaderOf(to), o.outputs[0])
		}
	}
	for _, f := range held {
		f.Release()
	}
}

// receiveTerms returns all terms of a piece, and the frames that hold them.
func (p *pipeline) receiveTerms(o operand) (terms []term, held []Frame) {
	for from, other := range p.layout.processes {
		var m message
		switch {
		case p.err != nil:
		case from != p.layout.own:
			m = p.receiveChunk(p.layout.leaderOf(from), payloadSize(other.subtrees, o))
		case p.isExchange:
			m, p.sent = message{payload: p.sent[0].Bytes, frame: p.sent[0]}, p.sent[1:]
		default:
			terms = p.appendInputs(terms, o)
			continue
		}
		held = append(held, m.frame)
		if p.err != nil {
			return nil, held
		}
		terms, _ = readTerms(terms, m.payload, o, other.subtrees)
	}
	sortTerms(terms)
	return terms, held
}

func (p *pipeline) storeResults(i int) {
	for from := range p.otherProcesses(p.layout, -1) {
		for _, c := range p.batch(from, i) {
			if p.isSentTo(p.layout.own, c.of) {
				p.storeResult(from, c)
			}
		}
	}
}

func (p *pipeline) storeResult(from int, c piece) {
	m := p.receiveChunk(p.layout.leaderOf(from), c.stop-c.start)
	defer m.release()
	if p.err != nil {
		return
	}
	for _, output := range c.of.outputs {
		copy(output[c.start:c.stop], m.payload)
	}
}
