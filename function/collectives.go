package function

import (
	"cmp"
	"slices"
)

// These passes choose where the replicas meet. No element of an all-reduce has a bearing on another, so they change no bit.

// groupCollectives puts each all-reduce off, with the small ops that follow from it, until something else needs it.
// Those that meet on the way become one, so the replicas wait for each other less often.
func (p *program) groupCollectives() {
	var group *node
	var followers, order []*node
	pending := map[*value]bool{}
	flush := func() {
		if group != nil {
			order = append(append(order, group), followers...)
			group, followers, pending = nil, nil, map[*value]bool{}
		}
	}
	for _, n := range p.nodes {
		waits, reduces := slices.ContainsFunc(n.operands, func(v *value) bool { return pending[v] }), n.record.Combines != nil
		switch {
		case reduces && group != nil && !waits && group.attrs.Equal(n.attrs):
			group.operands, group.results = append(group.operands, n.operands...), append(group.results, n.results...)
		case reduces:
			flush()
			group = n
		case waits && n.removable() && !n.def.Collective && p.small(n.operands) && p.small(n.results):
			followers = append(followers, n)
		default:
			if waits || !n.removable() || n.def.Collective {
				flush()
			}
			order = append(order, n)
			continue
		}
		for _, v := range n.results {
			pending[v] = true
		}
	}
	flush()
	p.nodes = order
}

const (
	// From bucketBytes, an all-reduce takes so much longer than a meeting that it can have one of its own.
	bucketBytes = 4 << 20
	// Over a network, the last bucket has nothing to hide behind. So an all-reduce is cut into about so many, if those can have
	// the least size that is worth the latencies of a call.
	networkBuckets, leastBucketBytes = 8, 1 << 20
)

func (p *program) bucketSize(n *node) float64 {
	if !p.networked {
		return bucketBytes
	}
	total := 0.0
	for _, v := range n.operands {
		total += bytesOf(v.typ)
	}
	return min(max(total/networkBuckets, leastBucketBytes), bucketBytes)
}

// bucketCollectives cuts each large all-reduce into buckets, and reduces each as soon as its operands are there. So
// the gradients of the last layers are summed, and freed, while the backward pass goes on.
func (p *program) bucketCollectives() {
	places := map[*value]int{} // how many nodes have run when it is there
	for i, n := range p.nodes {
		for _, v := range n.results {
			places[v] = i + 1
		}
	}
	after := map[int][]*node{}
	for _, n := range p.nodes {
		if n.record.Combines == nil {
			continue
		}
		ready := func(operand int) int { return places[n.operands[operand]] }
		order := make([]int, len(n.operands))
		for i := range order {
			order[i] = i
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(ready(a), ready(b)) })
		buckets := fillBuckets(n, order, p.bucketSize(n))
		for _, bucket := range buckets[:len(buckets)-1] {
			place := ready(bucket[len(bucket)-1])
			after[place] = append(after[place], n.with(bucket))
		}
		if len(buckets) > 1 {
			*n = *n.with(buckets[len(buckets)-1])
		}
	}
	nodes := after[0]
	for i, n := range p.nodes {
		nodes = append(append(nodes, n), after[i+1]...)
	}
	p.nodes = nodes
}

// fillBuckets cuts a list of a node's operands into runs, each of which but the last has at least the given bytes.
func fillBuckets(n *node, operands []int, size float64) (buckets [][]int) {
	bytes := 0.0
	for i, operand := range operands {
		if i == 0 || bytes >= size {
			buckets, bytes = append(buckets, nil), 0
		}
		buckets[len(buckets)-1] = append(buckets[len(buckets)-1], operand)
		bytes += bytesOf(n.operands[operand].typ)
	}
	return buckets
}

// with returns a copy of an all-reduce that has only some of its operands, and their results.
func (n *node) with(operands []int) *node {
	part := *n
	part.operands, part.results = nil, nil
	for _, i := range operands {
		part.operands, part.results = append(part.operands, n.operands[i]), append(part.results, n.results[i])
	}
	return &part
}

// hoistScatters runs each reduce-scatter as soon as its operand is there. So only one layer at a time has a whole gradient.
func (p *program) hoistScatters() {
	p.hoist(func(n *node) bool { return n.record.Scatters })
}

// hoistCasts does the same for a cast whose result is all-reduced, which would otherwise hold up its bucket.
func (p *program) hoistCasts() {
	reduced := map[*value]bool{}
	for _, n := range p.nodes {
		for i := 0; n.record.Combines != nil && i < len(n.operands); i++ {
			reduced[n.operands[i]] = true
		}
	}
	p.hoist(func(n *node) bool { return n.def.Name == "Cast" && reduced[n.results[0]] })
}

// hoist moves some nodes of one operand to where that is made.
func (p *program) hoist(chosen func(*node) bool) {
	isHoisted := func(n *node) bool { return chosen(n) && n.operands[0].maker != nil }
	followers := map[*value][]*node{}
	for _, n := range p.nodes {
		if isHoisted(n) {
			followers[n.operands[0]] = append(followers[n.operands[0]], n)
		}
	}
	var order []*node
	for _, n := range p.nodes {
		if isHoisted(n) {
			continue
		}
		next := len(order)
		for order = append(order, n); next < len(order); next++ {
			for _, v := range order[next].results {
				order = append(order, followers[v]...)
			}
		}
	}
	p.nodes = order
}
