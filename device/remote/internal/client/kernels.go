package client

import (
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/internal/kernel"
)

// Kernels names, for each task, all the kernels that have computed for it.
func (c *Cluster) Kernels() (names []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	mix := c.mixLocked()
	for _, task := range c.connections {
		names = append(names, strings.Join(mix.Names(task.kinds), "+"))
	}
	return names
}

func (c *Cluster) mixLocked() (mix arithmetic.Mix) {
	for _, task := range c.connections {
		mix = append(mix, task.kinds...)
	}
	return mix
}

// warnOfMix logs each mix once.
func (c *Cluster) warnOfMix() {
	c.mu.Lock()
	mix := c.mixLocked()
	names := mix.Names(mix)
	known := slices.Equal(names, c.lastMix)
	c.lastMix = names
	c.mu.Unlock()
	if !known {
		mix.Warn(c.ctx, c.config.Logger)
	}
}

// noteClientComputes records that the client's own kernels have a part in the task's work.
func (c *connection) noteClientComputes() {
	if c.hello.Arithmetic == arithmetic.Revision {
		return
	}
	if noted := c.clientComputes.Swap(true); noted {
		return
	}
	c.cluster.mu.Lock()
	c.kinds = append(c.kinds, arithmetic.Of(kernel.Name(), arithmetic.Revision))
	c.cluster.mu.Unlock()
	c.cluster.warnOfMix()
}
