package ccl

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
)

// Version 1 of the protocol is for groups that have a worker or a client of an earlier release, and must never change. Each
// member speaks for itself, and no data moves before the check is over. n is the size of the group.

const (
	// A buffer goes along the tree if it is small, or if each member's part would be too small for a message.
	treeBytes, treeBytesPerMember = 16 << 10, 256
	// In a dense group a process sends the messages of all its members, so each part has to be larger.
	denseTreeBytesPerMember = 64 << 10
)

func (w *wireLink) runVersion1() {
	r := &w.membership.request
	w.requests = append(w.requests[:0], r)
	w.agree()
	if r.Kind == ReduceScatter || !r.hearsFromAll() {
		w.confirm()
	}
	switch {
	case w.err != nil:
	case r.Kind == AllReduce && len(w.membership.ranks) == 2:
		w.withFusion(w.operands(), w.reduceInPipeline)
	case r.Kind == AllReduce || r.Kind == Reduce:
		w.withFusion(w.operands(), w.reduceEach)
	case r.Kind == ReduceScatter && w.dense() && w.suitsTree(r.inputBytes):
		w.scatterByTree(&r.buffers[0], r.bounds)
	case r.Kind == ReduceScatter:
		w.reduceInPipeline(w.operands())
	case r.Kind == AllGather && w.dense():
		w.gatherAndBroadcast()
	default:
		w.move()
	}
}

// dense reports whether the group has many members to a process. A message from each member to each other would then
// cost a process the square of its members, and put no more machines to work.
func (w *wireLink) dense() bool { return len(w.membership.ranks) >= 8*len(w.endpoint.peers.firsts) }

func (w *wireLink) suitsTree(bytes int) bool {
	if w.dense() {
		return bytes/len(w.membership.ranks) <= denseTreeBytesPerMember
	}
	return bytes <= max(treeBytes, treeBytesPerMember*len(w.membership.ranks))
}

// agree compares the members' requests in ⌈log₂ n⌉ rounds of one small message each. Each member passes on the
// digest of its request, or zeros once it has seen one that differs, to a member twice as far as the last.
func (w *wireLink) agree() {
	r, rank, n := &w.membership.request, w.membership.rank, len(w.membership.ranks)
	var own, other, differs [sha256.Size]byte
	if r.refusal == nil {
		own = sha256.Sum256(r.signature)
	}
	for distance := 1; distance < n; distance *= 2 {
		w.send((rank+distance)%n, own[:])
		w.receive((rank-distance+n)%n, other[:])
		if own != other {
			own = differs
		}
	}
	if own == differs && w.err == nil {
		w.explainDisagreement()
	}
}

// confirm waits until every member has seen the agreement.
func (w *wireLink) confirm() {
	rank, n := w.membership.rank, len(w.membership.ranks)
	for distance := 1; distance < n; distance *= 2 {
		w.send((rank+distance)%n, nil)
		w.receive((rank-distance+n)%n, nil)
	}
}

func (w *wireLink) reduceEach(operands []operand) {
	for i, o := range operands {
		b := Buffer{dtype: o.dtype, src: o.inputs[0]}
		if len(o.outputs) > 0 {
			b.dst = o.outputs[0]
		}
		if !w.suitsTree(len(b.src)) {
			w.reduceInPipeline(operands[i : i+1])
		} else if len(b.src) > 0 {
			w.reduceByTree(&b)
		}
	}
}

// reduceByTree sends partial results up the fixed tree to member 0, and the result back down: 2⌈log₂ n⌉ rounds.
func (w *wireLink) reduceByTree(b *Buffer) {
	asked, rank, result := &w.membership.request, w.membership.rank, b.dst
	if rank == 0 && result == nil {
		result = memory.New(len(b.src))
	}
	w.reduceUpTree(b, result)
	switch {
	case asked.Kind == AllReduce:
		w.broadcast(result, 0)
	case asked.Root == 0:
	case rank == 0:
		w.send(asked.Root, result)
	case rank == asked.Root:
		w.receive(0, result)
	}
}

// scatterByTree is a reduce-scatter in which member 0 hands out the parts.
func (w *wireLink) scatterByTree(b *Buffer, bounds []int) {
	if !w.fit(b, bounds[w.membership.rank+1]-bounds[w.membership.rank]) {
		return
	}
	if w.membership.rank > 0 {
		w.reduceUpTree(b, nil)
		w.receive(0, b.dst)
		return
	}
	result := memory.New(len(b.src))
	w.reduceUpTree(b, result)
	for to := range w.others(1) {
		w.send(to, result[bounds[to]:bounds[to+1]])
	}
	if w.err == nil {
		copy(b.dst, result[:bounds[1]])
	}
}

// reduceUpTree writes the result on member 0 alone. It goes a chunk at a time, so that its scratch memory is small.
func (w *wireLink) reduceUpTree(b *Buffer, result []byte) {
	rank, n := w.membership.rank, len(w.membership.ranks)
	r := takeReducer(b.dtype, w.membership.request.Reduction, n)
	defer r.release()
	scratch := newMessage(min(r.wideSize(len(b.src)), MaxPayload))
	defer scratch.release()
	step := MaxPayload / r.wide.Size() * b.dtype.Size()
	for start := 0; start < len(b.src) && w.err == nil; start += step {
		stop := min(start+step, len(b.src))
		total := scratch.payload[:r.wideSize(stop-start)]
		kernel.Convert(r.wide, total, b.dtype, b.src[start:stop])
		for distance := 1; distance < n; distance *= 2 {
			if rank&distance != 0 {
				w.sendChunk(rank-distance, total, uint64(r.wideSize(len(b.src))))
				break
			}
			if rank+distance < n {
				m := w.receiveChunk(rank+distance, len(total))
				if w.err == nil {
					r.combine(total, total, m.payload)
				}
				m.release()
			}
		}
		if rank == 0 && w.err == nil {
			r.finish(result[start:stop], total)
		}
	}
}

// gatherAndBroadcast is an all-gather through member 0, in 3n messages.
func (w *wireLink) gatherAndBroadcast() {
	r := &w.membership.request
	b, own := &r.buffers[0], r.partFor(0)
	if w.membership.rank > 0 {
		w.send(0, own)
		total := make([]byte, 8)
		w.broadcast(total, 0)
		size := w.checkSize(0, binary.LittleEndian.Uint64(total))
		if w.fit(b, size) {
			w.broadcast(b.dst, 0)
		}
		return
	}
	bounds := []int{0, len(own)}
	for from := 1; from < len(w.membership.ranks); from++ {
		bounds = append(bounds, bounds[from]+w.incoming(from))
	}
	if !w.fit(b, bounds[len(bounds)-1]) {
		return
	}
	copy(b.dst, own)
	for from := 1; from < len(w.membership.ranks); from++ {
		w.receive(from, b.dst[bounds[from]:bounds[from+1]])
	}
	w.broadcast(binary.LittleEndian.AppendUint64(nil, uint64(len(b.dst))), 0)
	w.broadcast(b.dst, 0)
}
