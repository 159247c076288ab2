package ccl

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
)

const (
	// A buffer goes along the tree if it is small, or if each member's part would be too small for a message.
	treeBytes, treeBytesPerMember = 16 << 10, 256
	// In a dense group a process sends the messages of all its members, so each part has to be larger.
	denseTreeBytesPerMember = 64 << 10
	// windowBytes is about what a member has in flight in each stage of a pipeline.
	windowBytes = 4 << 20
	// Below fusedBytes, copying a buffer costs less than a message of its own.
	fusedBytes = 256 << 10
)

// reduceAll runs an all-reduce or a reduce. Small buffers of one type travel as one.
func (w *wireLink) reduceAll() {
	var travelling []Buffer
	var unfuse []func()
	buffers := w.membership.request.buffers
	isSmall := func(b Buffer) bool { return len(buffers) > 1 && len(b.src) < fusedBytes }
	for i, b := range buffers {
		alike := func(other Buffer) bool { return other.dtype == b.dtype && isSmall(other) }
		if !isSmall(b) {
			travelling = append(travelling, b)
		} else if slices.IndexFunc(buffers, alike) == i {
			fused, split := w.fuse(slices.DeleteFunc(slices.Clone(buffers), func(other Buffer) bool { return !alike(other) }))
			travelling, unfuse = append(travelling, fused), append(unfuse, split)
		}
	}
	if len(w.membership.ranks) == 2 && w.membership.request.Kind == AllReduce && w.endpoint.native == nil {
		w.reduceByExchange(travelling)
	} else {
		for i := range travelling {
			w.reduceOne(&travelling[i])
		}
	}
	for i := 0; w.err == nil && i < len(unfuse); i++ {
		unfuse[i]()
	}
}

// fuse returns one buffer that holds the inputs of several, and a function that hands its output back to them.
func (w *wireLink) fuse(buffers []Buffer) (fused Buffer, split func()) {
	size := 0
	for _, b := range buffers {
		size += len(b.src)
	}
	if !w.fit(&fused, size) {
		return Buffer{dtype: buffers[0].dtype}, nil
	}
	data := fused.dst[:0]
	for _, b := range buffers {
		data = append(data, b.src...)
	}
	return Buffer{dtype: buffers[0].dtype, dst: data, src: data}, func() {
		for _, b := range buffers {
			data = data[copy(b.dst, data):]
		}
	}
}

// reduceByExchange has two members send each other all of their inputs, and both combine them. That is as many bytes as by
// parts, in one round.
func (w *wireLink) reduceByExchange(buffers []Buffer) {
	const chunksAhead = 2
	var parts []Buffer
	for _, b := range buffers {
		for start := 0; start < len(b.src); start += MaxPayload {
			stop := min(start+MaxPayload, len(b.src))
			parts = append(parts, Buffer{dtype: b.dtype, dst: b.dst[start:stop], src: b.src[start:stop]})
		}
	}
	other, sent := 1-w.membership.rank, 0
	for i := 0; i < len(parts) && w.err == nil; i++ {
		for ; sent < min(i+chunksAhead, len(parts)); sent++ {
			w.send(other, parts[sent].src)
		}
		m, r := w.receiveChunk(other, len(parts[i].src)), takeReducer(parts[i].dtype, w.membership.request.Reduction, 2)
		r.inputs, r.outputs = append(r.inputs, parts[i].src, parts[i].src), append(r.outputs, parts[i].dst)
		r.inputs[other] = m.payload
		if w.err == nil {
			r.run()
		}
		r.release()
		m.release()
	}
}

func (w *wireLink) reduceOne(b *Buffer) {
	if native := w.nativeFor(b); native != nil {
		w.reduceNatively(native, b)
	} else if !w.suitsTree(b) {
		w.reduceByParts(b, evenBounds(nil, b, len(w.membership.ranks)))
	} else if len(b.src) > 0 {
		w.reduceByTree(b)
	}
}

func (w *wireLink) suitsTree(b *Buffer) bool {
	if w.dense() {
		return len(b.src)/len(w.membership.ranks) <= denseTreeBytesPerMember
	}
	return len(b.src) <= max(treeBytes, treeBytesPerMember*len(w.membership.ranks))
}

func (w *wireLink) nativeFor(b *Buffer) AllReducer {
	native := w.endpoint.native
	asked, processes := &w.membership.request, w.endpoint.transport.Size()
	if native != nil && asked.Kind == AllReduce && len(b.src) > 0 && len(w.membership.ranks) == processes && w.endpoint.size == processes && native.Reduces(b.dtype, asked.Reduction) {
		return native
	}
	return nil
}

// reduceNatively goes on listening for the others' failures, of which the transport's all-reduce knows nothing.
func (w *wireLink) reduceNatively(native AllReducer, b *Buffer) {
	if w.err != nil {
		return
	}
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	done, err := make(chan time.Time), guard.ErrGoexit
	go func() {
		defer close(done)
		defer guard.Recover(&err)
		err = native.AllReduce(ctx, uint64(w.membership.id.derive(AllReduce, w.round, uint64(w.endpoint.world))), b.dst, b.src, b.dtype, w.membership.request.Reduction)
	}()
	w.await(func() bool { return false }, done)
	cancel()
	<-done
	w.err = cmp.Or(w.err, err)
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
				w.sendChunk(rank-distance, total, r.wideSize(len(b.src)))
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

// reduceByParts has each member combine one part of the buffer from the very inputs of all, as in shared memory,
// and send the result to those who want it. For an all-reduce each member sends 2(n-1)/n of the buffer.
//
// The parts go in chunks through three stages. While chunk i of the inputs is sent, chunk i-1 is combined and its
// result sent, and the results for chunk i-2 are stored.
func (w *wireLink) reduceByParts(b *Buffer, bounds []int) {
	p := pipeline{wireLink: w, buffer: b, bounds: bounds, chunk: min(max(windowBytes/len(w.membership.ranks), 16<<10), MaxPayload) &^ 7}
	p.reducer = takeReducer(b.dtype, w.membership.request.Reduction, len(w.membership.ranks))
	defer p.reducer.release()
	longest := 0
	for part := range w.membership.ranks {
		longest = max(longest, bounds[part+1]-bounds[part])
	}
	for i := 0; (i-2)*p.chunk < longest && w.err == nil; i++ {
		p.sendInputs(i)
		p.combine(i - 1)
		p.storeResults(i - 2)
	}
}

// A pipeline is the state of one reduceByParts.
type pipeline struct {
	*wireLink
	buffer  *Buffer
	reducer *reducer
	bounds  []int
	chunk   int
	held    []message
	spare   []byte // for results that this member does not keep
}

// rangeOf returns chunk i of a member's part, which is empty if there is no such chunk.
func (p *pipeline) rangeOf(member, i int) (start, stop int) {
	start, end := p.bounds[member], p.bounds[member+1]
	return min(start+max(i, 0)*p.chunk, end), min(start+max(i+1, 0)*p.chunk, end)
}

func (p *pipeline) wantsAll(member int) bool {
	asked := &p.membership.request
	return asked.Kind == AllReduce || asked.Kind == Reduce && member == asked.Root
}

func (p *pipeline) sendInputs(i int) {
	for to := range p.others(1) {
		if start, stop := p.rangeOf(to, i); start < stop {
			p.send(to, p.buffer.src[start:stop])
		}
	}
}

func (p *pipeline) combine(i int) {
	rank := p.membership.rank
	start, stop := p.rangeOf(rank, i)
	if start == stop {
		return
	}
	r := p.reducer
	r.reset()
	for from := range p.membership.ranks {
		m := message{payload: p.buffer.src[start:stop]}
		if from != rank {
			m = p.receiveChunk(from, stop-start)
		}
		p.held, r.inputs = append(p.held, m), append(r.inputs, m.payload)
	}
	result := p.resultFor(start, stop)
	r.outputs = append(r.outputs, result)
	if p.err == nil {
		r.run()
	}
	for _, m := range p.held {
		m.release()
	}
	p.held = p.held[:0]
	for to := range p.others(1) {
		if p.wantsAll(to) {
			p.send(to, result)
		}
	}
}

func (p *pipeline) resultFor(start, stop int) []byte {
	switch rank := p.membership.rank; {
	case p.wantsAll(rank):
		return p.buffer.dst[start:stop]
	case p.membership.request.Kind == ReduceScatter:
		return p.buffer.dst[start-p.bounds[rank] : stop-p.bounds[rank]]
	case p.spare == nil:
		p.spare = memory.New(stop - start) // the first chunk is the longest
	}
	return p.spare[:stop-start]
}

func (p *pipeline) storeResults(i int) {
	if !p.wantsAll(p.membership.rank) {
		return
	}
	for from := range p.others(-1) {
		if start, stop := p.rangeOf(from, i); start < stop {
			p.receive(from, p.buffer.dst[start:stop])
		}
	}
}
