package client

import (
	"bytes"

	"github.com/lockstep/lockstep/customdevice"
)

// sharers returns into how many shares the worker should divide its cores for a lane at the site. A worker that has
// them to itself gets 0: its scheduler sees which are idle, so one replica may use those that the others leave.
func (c *connection) sharers(site *customdevice.Site) uint64 {
	workers := c.cluster.workersOn(c.hello.Cores)
	if workers <= 1 {
		return 0
	}
	replicas := 1
	if g := c.cluster.groupOf(site.Group); g != nil {
		replicas = max(g.replicas[c], 1)
	}
	return uint64(workers) * uint64(replicas)
}

// workersOn counts the tasks that run on the cores with the given digest, and are not lost.
func (c *Cluster) workersOn(digest []byte) (count int) {
	if len(digest) == 0 {
		return 0
	}
	for _, task := range c.tasks() {
		if bytes.Equal(task.hello.Cores, digest) && task.ctx.Err() == nil {
			count++
		}
	}
	return count
}
