package client

import (
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/internal/kernel"
)

// Kernels returns what cpu.Kernels says on each task, or in lower case the type of its devices if they are no CPUs.
//
// Releases of lockstep may round differently. If the job mixes revisions of the arithmetic, each name ends in its own, as
// avx2/r1 does. A task has several names, joined by +, if its worker has come back as another, or if this process has
// computed for it or beside it in another revision. The cluster logs a warning of any mix that can change a result.
func (c *Cluster) Kernels() (names []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	mix := c.mix()
	for _, task := range c.connections {
		names = append(names, strings.Join(mix.Names(task.kinds), "+"))
	}
	return names
}

// mix needs the mutex.
func (c *Cluster) mix() (mix arithmetic.Mix) {
	for _, task := range c.connections {
		mix = append(mix, task.kinds...)
	}
	return mix
}

// warnOfMix logs each mix once.
func (c *Cluster) warnOfMix() {
	c.mu.Lock()
	mix := c.mix()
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
	if c.hello.Arithmetic == arithmetic.Revision || c.clientComputes.Swap(true) {
		return
	}
	c.cluster.mu.Lock()
	c.kinds = append(c.kinds, arithmetic.Of(kernel.Name(), arithmetic.Revision))
	c.cluster.mu.Unlock()
	c.cluster.warnOfMix()
}

// decline leaves an op to the fallback, which runs it in the client if it cannot break it up.
func (c *connection) decline(def *customdevice.OpDef) error {
	if def.Decompose == nil && def.Kernel != nil && !def.Foreign {
		c.noteClientComputes()
	}
	return customdevice.ErrDeclined
}
