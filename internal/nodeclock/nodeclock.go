// Package nodeclock lets a logging device learn when each node of a graph ran, without making the graph run op by op.
package nodeclock

import (
	"context"
	"time"
)

// A Clock lists the nodes of one call in the order in which they finished.
type Clock struct {
	graph any
	Start time.Time
	Laps  []Lap
}

// A Lap is a node, and when it finished. It began when the one before it had.
type Lap struct {
	Node int
	End  time.Duration // from the clock's start
}

type key struct{}

// With returns a context for one call on one replica, and its clock. Stacked wrappers share the outermost's.
func With(ctx context.Context, graph any, nodes int) (context.Context, *Clock) {
	if c := From(ctx, graph); c != nil {
		return ctx, c
	}
	c := &Clock{graph, time.Now(), make([]Lap, 0, nodes)}
	return context.WithValue(ctx, key{}, c), c
}

// From returns the call's clock, or nil if nobody is watching that graph: a device in between may have rewritten it.
func From(ctx context.Context, graph any) *Clock {
	if c, ok := ctx.Value(key{}).(*Clock); ok && c.graph == graph {
		return c
	}
	return nil
}

// Ran notes that some nodes have just run as one. The first gets all of the time.
func (c *Clock) Ran(nodes ...int) {
	if c == nil {
		return
	}
	end := time.Since(c.Start)
	for _, node := range nodes {
		c.Laps = append(c.Laps, Lap{node, end})
	}
}
