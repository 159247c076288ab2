package client

import (
	"context"
	"slices"
	"time"
)

// awaitRedials calls the addresses of the lost tasks, and waits for the outcome.
func (c *Cluster) awaitRedials(ctx context.Context, limit time.Duration, lost ...*connection) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for range 2 { // a call that was under way may have come too early
		var calls []<-chan struct{}
		for _, task := range lost {
			calls = append(calls, c.redial(task, 0))
		}
		for _, call := range calls {
			select {
			case <-call:
			case <-ctx.Done():
				return
			}
		}
	}
}

// redial has a lost task's address called in the background, unless it is being called, or was within the interval.
// The channel is closed once that call is over.
func (c *Cluster) redial(lost *connection, interval time.Duration) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if lost.redialling != nil {
		return lost.redialling
	}
	over := make(chan struct{})
	if !slices.Contains(c.connections, lost) || lost.err() == nil || time.Since(lost.redialled) < interval {
		close(over)
		return over
	}
	lost.redialling, lost.redialled = over, time.Now()
	c.redials.Go(func() {
		defer close(over)
		if next, err := c.connect(c.ctx, lost.job, lost.task, lost.address); err == nil {
			c.replace(lost, next)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		lost.redialling = nil
	})
	return over
}

// replace gives a lost task its new connection, unless the cluster has changed meanwhile.
func (c *Cluster) replace(lost, next *connection) {
	c.mu.Lock()
	i := slices.Index(c.connections, lost)
	if i >= 0 {
		for _, kind := range lost.kinds {
			if !slices.Contains(next.kinds, kind) {
				next.kinds = append(next.kinds, kind)
			}
		}
		c.connections = slices.Clone(c.connections)
		c.connections[i] = next
	}
	c.mu.Unlock()
	if i < 0 {
		next.closeFor(nil)
		return
	}
	lost.closeFor(next)
	c.warnOfMix()
}
