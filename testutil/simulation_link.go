package testutil

import "slices"

// A port is one direction of a link. It transmits one message at a time, and shares its bandwidth evenly between the
// ranks that send through it, by self-clocked fair queueing. Each rank's messages keep their order.
// The scheduler's mutex guards it.
type port struct {
	Link
	busy bool

	// Messages go in order of their tags. A tag is the message's size, added to its sender's last tag or, if the
	// sender has nothing waiting, to that of the message being transmitted.
	waiting  priorityQueue[int64, *message]
	lastTags map[int]int64 // by sender
	current  int64
}

func (p *port) enqueue(m *message) {
	if p.lastTags == nil {
		p.lastTags = map[int]int64{}
	}
	tag := max(p.lastTags[m.from], p.current) + int64(m.size)
	p.lastTags[m.from] = tag
	p.waiting.push(tag, m)
}

func (p *port) dequeue() *message {
	p.current = p.waiting.least()
	return p.waiting.pop()
}

// A portTree holds the ports of a cluster, by level and member.
type portTree struct {
	cluster  *Cluster
	up, down [levelCount][]port
}

func newPortTree(c *Cluster) portTree {
	tree := portTree{cluster: c}
	for level := range levelCount {
		usual, exceptions := c.links(level)
		ports := slices.Repeat([]port{{Link: usual}}, c.count(level))
		for i, link := range exceptions {
			ports[i].Link = link
		}
		tree.up[level], tree.down[level] = ports, slices.Clone(ports)
	}
	return tree
}

// route returns the ports that a message crosses, in order.
func (t *portTree) route(from, to int) []*port {
	source, target, top := t.cluster.place(from), t.cluster.place(to), t.cluster.top(from, to)
	route := make([]*port, 2*(top+1))
	for level := range top + 1 {
		route[level] = &t.up[level][source[level]]
		route[len(route)-1-level] = &t.down[level][target[level]]
	}
	return route
}
