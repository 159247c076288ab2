package client

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
)

// Replicas returns n devices that can move, divided evenly among the tasks and among each one's devices.
func (c *Cluster) Replicas(n int) (devices []customdevice.Device) {
	c.mu.Lock()
	defer c.mu.Unlock()
	load := c.loadLocked()
	for i := 0; i < n && len(c.connections) > 0; i++ {
		task := c.connections[i*min(n, len(c.connections))/n]
		d := newDevice(&placement{task, load[task] % len(task.devices)})
		d.origin, d.buffers = &taskName{task.job, task.task}, map[*buffer]bool{}
		c.replicas = append(c.replicas, d)
		devices = append(devices, d)
		load[task]++
	}
	return devices
}

// loadLocked counts the replicas on each task, and forgets those that are closed.
func (c *Cluster) loadLocked() map[*connection]int {
	c.replicas = slices.DeleteFunc(c.replicas, func(d *device) bool { return d.closed.Load() })
	load := map[*connection]int{}
	for _, d := range c.replicas {
		load[d.placement.Load().conn]++
	}
	return load
}

// leastBusy returns the next device of the task that has the fewest replicas.
func (c *Cluster) leastBusy(tasks []*connection) *placement {
	c.mu.Lock()
	defer c.mu.Unlock()
	load := c.loadLocked()
	task := slices.MinFunc(tasks, func(a, b *connection) int { return load[a] - load[b] })
	return &placement{task, load[task] % len(task.devices)}
}
