package ccl

import (
	"cmp"
	"math/bits"
	"slices"
)

// A subtree is a node of the fixed tree: some consecutive members, whose values are combined before any other is added.
type subtree struct{ first, members int }

func (s subtree) end() int { return s.first + s.members }

// joinSiblings returns the fewest subtrees that have the members of the given ones, in a group of the given size.
func joinSiblings(subtrees []subtree, size int) (joined []subtree) {
	slices.SortFunc(subtrees, func(a, b subtree) int { return cmp.Compare(a.first, b.first) })
	for _, right := range subtrees {
		for len(joined) > 0 {
			left := joined[len(joined)-1]
			isLeftChild := bits.OnesCount(uint(left.members)) == 1 && left.first%(2*left.members) == 0
			if !isLeftChild || left.end() != right.first || right.end() != min(left.end()+left.members, size) {
				break
			}
			joined, right = joined[:len(joined)-1], subtree{left.first, left.members + right.members}
		}
		joined = append(joined, right)
	}
	return joined
}

// A layout says how the members of a group are spread over processes, as one of those sees it. It never changes.
type layout struct {
	processes []process // in order of their first members
	processOf []int     // by rank
	own       int
	hops      []hop // of this process, in the check of a call
	widest    int   // the most subtrees that a message of any hop has
}

// A process has some members of a group. The first is their leader, which speaks for them all.
type process struct {
	ranks    []int
	subtrees []subtree // what it can combine by itself
}

// A hop is one round of recursive doubling, in which two neighbouring blocks of processes learn what the other knows.
// It names processes by their leaders.
type hop struct {
	to, relay      []int // who gets the message of this block, and who gets that of the other block from here
	from           int
	isLower        bool      // this block comes before the other
	theirs, joined []subtree // of the other block, and of both
}

// newLayout takes the transport's rank of each member, and that of this process.
func newLayout(owners []int, own int) *layout {
	l := &layout{processOf: make([]int, len(owners))}
	indices := map[int]int{}
	for rank, owner := range owners {
		if _, known := indices[owner]; !known {
			indices[owner] = len(l.processes)
			l.processes = append(l.processes, process{})
		}
		p := &l.processes[indices[owner]]
		p.ranks = append(p.ranks, rank)
		p.subtrees = append(p.subtrees, subtree{rank, 1})
		l.processOf[rank] = indices[owner]
	}
	for i := range l.processes {
		l.processes[i].subtrees = joinSiblings(l.processes[i].subtrees, len(owners))
	}
	l.own = indices[own]
	l.planHops()
	return l
}

func (l *layout) here() *process { return &l.processes[l.own] }

func (l *layout) leaderOf(process int) int { return l.processes[process].ranks[0] }

func (l *layout) planHops() {
	var blocks [][]subtree
	for _, p := range l.processes {
		blocks = append(blocks, p.subtrees)
	}
	for width := 1; len(blocks) > 1; width *= 2 {
		var next [][]subtree
		for pair := range slices.Chunk(blocks, 2) {
			l.widest = max(l.widest, len(pair[0]), len(pair[len(pair)-1]))
			next = append(next, joinSiblings(slices.Concat(pair...), len(l.processOf)))
		}
		if own := l.own / width; own^1 < len(blocks) {
			h := l.route(width)
			h.theirs, h.joined = blocks[own^1], next[own/2]
			l.hops = append(l.hops, h)
		}
		blocks = next
	}
}

// fanOut bounds the copies of a message that a process sends at one remove from its source.
const fanOut = 8

// route pairs off the processes of two blocks. The upper block may be short, and each of its processes then serves several
// of the lower. If that would be too many, those that have been served pass the message on.
func (l *layout) route(width int) (h hop) {
	lower := l.own &^ (2*width - 1)
	upper := lower + width
	short := min(width, len(l.processes)-upper)
	// served lists the processes of the lower block that one serves, when so many can.
	served := func(from, servers int) (leaders []int) {
		for i := from; i < min(servers*fanOut, width); i += servers {
			leaders = append(leaders, l.leaderOf(lower+i))
		}
		return leaders
	}
	if l.own >= upper {
		return hop{to: served(l.own-upper, short), from: l.leaderOf(l.own - width)}
	}
	offset := l.own - lower
	h = hop{from: l.leaderOf(upper + offset%short), isLower: true}
	if offset < short {
		h.to = []int{h.from}
	}
	for servers := short * fanOut; servers < width; servers *= fanOut {
		if offset < servers {
			h.relay = append(h.relay, served(offset+servers, servers)...)
		} else {
			h.from = l.leaderOf(lower + offset%servers)
		}
	}
	return h
}
