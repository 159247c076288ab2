package ccl

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Kind says which collective a call is.
type Kind uint8

// The values are part of the protocol between members.
const (
	AllReduce Kind = iota + 1
	Reduce
	ReduceScatter
	Broadcast
	AllGather
	Gather
	Scatter
	AllToAll
	Permute
	Barrier
	Split
	Send
	Receive
)

var kinds = [...]struct {
	name    string
	reduces bool
	rooted  bool
	counted bool // takes WithCounts
	even    bool // all inputs have one length
}{
	AllReduce:     {name: "all-reduce", reduces: true, even: true},
	Reduce:        {name: "reduce", reduces: true, rooted: true, even: true},
	ReduceScatter: {name: "reduce-scatter", reduces: true, counted: true, even: true},
	Broadcast:     {name: "broadcast", rooted: true, even: true},
	AllGather:     {name: "all-gather"},
	Gather:        {name: "gather", rooted: true},
	Scatter:       {name: "scatter", rooted: true, counted: true},
	AllToAll:      {name: "all-to-all", counted: true},
	Permute:       {name: "permute"},
	Barrier:       {name: "barrier"},
	Split:         {name: "split"},
	Send:          {name: "send", even: true},
	Receive:       {name: "receive", even: true},
}

// A Call is what a member asks for, apart from its data.
type Call struct {
	Kind        Kind
	Reduction   Reduction
	matchLine   bool // the members must agree on the line too
	unconfirmed bool // a send or a receive may end without hearing that the other end has not given up
	Root, Peer  int
	Table       []int // the counts, or the destinations
	label       string
	line        string
	refusal     error // why the member's own arguments are wrong
}

// CallOptions are the sum of a call's collective.CallOption values.
type CallOptions struct {
	Label  string
	Counts []int // nil for even parts
}

// A request is a call that is under way.
type request struct {
	// What other members read comes first, in as few cache lines as can be. They read inputBytes before anything
	// else, which fetches the last of those lines together with the first.
	_              cacheLine
	signature      []byte // all that the members must agree on; empty if the request is refused
	shortSignature [16]byte
	oneBuffer      [1]Buffer // holds buffers, if there is just one
	inputBytes     int
	_              cacheLine

	buffers []Buffer
	Call
	bounds []int // where each member's part of src begins, in bytes
}

// prepare checks what can be checked without the other members. A member whose arguments are wrong still enters
// the round, so that they learn of it.
func (r *request) prepare(rank, size int) {
	if r.refusal == nil {
		r.refusal = r.check(rank, size)
	}
	r.sign()
	r.inputBytes = 0
	for i := range r.buffers {
		r.inputBytes += len(r.buffers[i].src)
	}
}

func (r *request) check(rank, size int) error {
	if r.Root < 0 || r.Root >= size {
		return invalid.Argument("root %d is not a rank; ranks run from 0 to %d", r.Root, size-1)
	}
	if r.Kind == Permute && !isPermutation(r.Table, size) {
		return invalid.Argument("destinations %v must name each of the %d ranks once", r.Table, size)
	}
	for i := range r.buffers {
		if err := r.checkBuffer(&r.buffers[i], rank); err != nil {
			return err
		}
	}
	if len(r.buffers) > 1 {
		return checkSeparate(r.buffers)
	}
	if kinds[r.Kind].counted && (r.Kind != Scatter || rank == r.Root) {
		return r.divide(size)
	}
	return nil
}

func isPermutation(ranks []int, size int) bool {
	seen := make([]bool, size)
	for _, rank := range ranks {
		if rank < 0 || rank >= size || seen[rank] {
			return false
		}
		seen[rank] = true
	}
	return len(ranks) == size
}

var errOverlap = invalid.Argument("an output overlaps another buffer in part; use separate buffers, or work exactly in place")

func (r *request) checkBuffer(b *Buffer, rank int) error {
	switch {
	case rank == r.Root:
	case r.Kind == Reduce || r.Kind == Gather:
		b.dst = nil
	case r.Kind == Scatter:
		b.src = nil
	}
	if kinds[r.Kind].reduces {
		if err := r.Reduction.Check(b.dtype); err != nil {
			return err
		}
	}
	if (r.Kind == AllReduce || r.Kind == Reduce && rank == r.Root) && len(b.dst) != len(b.src) {
		return invalid.Argument("the output has %d elements and the input %d; they must be equally long", len(b.dst)/b.dtype.Size(), b.length())
	}
	shared, nested := overlap(b.dst, b.src)
	switch {
	case shared && !nested:
		return errOverlap
	case shared && (!kinds[r.Kind].even || r.Kind == ReduceScatter):
		// Elements change places, so the output would overwrite input that another member still needs.
		copied, err := allocate(len(b.src))
		if err != nil {
			return err
		}
		b.src = append(copied[:0], b.src...)
	}
	return nil
}

// checkSeparate refuses an output that shares memory with another tensor's input or output.
func checkSeparate(buffers []Buffer) error {
	type extent struct {
		start, stop uintptr
		written     bool
	}
	extents := make([]extent, 0, 2*len(buffers))
	for _, b := range buffers {
		if len(b.src) == 0 {
			continue
		}
		start, stop := span(b.dst)
		extents = append(extents, extent{start, stop, true})
		if &b.dst[0] != &b.src[0] {
			start, stop = span(b.src)
			extents = append(extents, extent{start, stop, false})
		}
	}
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	var usedTo, writtenTo uintptr
	for _, e := range extents {
		if e.start < writtenTo || e.written && e.start < usedTo {
			return errOverlap
		}
		usedTo = max(usedTo, e.stop)
		if e.written {
			writtenTo = e.stop
		}
	}
	return nil
}

// divide sets the bounds of each member's part.
func (r *request) divide(size int) error {
	b := &r.buffers[0]
	if r.Table == nil {
		r.bounds = evenBounds(r.bounds[:0], b, size)
		return nil
	}
	r.bounds = append(r.bounds[:0], 0)
	total := 0
	for _, count := range r.Table {
		if count < 0 || count > b.length() {
			break
		}
		total += count
		r.bounds = append(r.bounds, total*b.dtype.Size())
	}
	if len(r.Table) != size || len(r.bounds) != size+1 || total != b.length() {
		return invalid.Argument("counts %v must split the %d elements among the %d members", r.Table, b.length(), size)
	}
	return nil
}

func evenBounds(bounds []int, b *Buffer, parts int) []int {
	for part := range parts + 1 {
		bounds = append(bounds, even.Start(b.length(), parts, part)*b.dtype.Size())
	}
	return bounds
}

func (r *request) sign() {
	s := r.signature[:0]
	if r.refusal != nil {
		r.signature = s
		return
	}
	s = append(s, byte(min(r.Kind, Send)), byte(r.Reduction)) // a receive matches a send
	s = binary.AppendUvarint(s, uint64(r.Root))
	s = append(binary.AppendUvarint(s, uint64(len(r.label))), r.label...)
	switch r.Kind {
	case Permute:
		s = appendInts(s, r.Table)
	case ReduceScatter:
		s = appendInts(s, r.bounds)
	}
	for i := range r.buffers {
		b := &r.buffers[i]
		s = append(s, byte(b.dtype))
		switch {
		case b.shape != nil:
			s = appendInts(s, b.shape)
		case kinds[r.Kind].even:
			s = binary.AppendUvarint(append(s, 1), uint64(b.length())) // as the shape of a vector
		}
	}
	if r.matchLine {
		s = append(append(s, 0), r.line...) // no element type is 0
	}
	r.signature = s
}

func appendInts(s []byte, values []int) []byte {
	s = binary.AppendUvarint(s, uint64(len(values)))
	for _, value := range values {
		s = binary.AppendUvarint(s, uint64(value))
	}
	return s
}

// sends reports whether data moves from one member to another, in a collective that does not reduce.
func (r *request) sends(from, to int) bool {
	switch r.Kind {
	case Broadcast, Scatter, Send, Receive:
		return from == r.Root
	case Gather:
		return to == r.Root
	case Permute:
		return r.Table[from] == to
	default:
		return true
	}
}

// partFor returns what this request's member sends to another.
func (r *request) partFor(to int) []byte {
	src := r.buffers[0].src
	if !kinds[r.Kind].counted {
		return src
	}
	return src[r.bounds[to]:r.bounds[to+1]]
}
