package remote

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/client"
)

// Jobs lists the addresses of each job's tasks, in order. An empty address leaves a task's number unused.
type Jobs map[string][]string

// A Cluster is a client's connections to some workers. It is safe for concurrent use.
type Cluster struct {
	_    [0]func() // not comparable, so that it can gain any field
	impl *client.Cluster
}

// Connect reaches every task, and checks that each speaks this version's protocol and defines its ops alike.
func Connect(ctx context.Context, jobs Jobs, options ...Option) (*Cluster, error) {
	c, err := newConfig(options)
	if err != nil {
		return nil, err
	}
	impl, err := client.Connect(ctx, jobs, client.Config{Transport: c.transport, Logger: c.logger, StartupWait: c.startupWait, EditHello: c.editHello})
	if err != nil {
		return nil, err
	}
	return &Cluster{impl: impl}, nil
}

// Update adds, removes and replaces tasks, so that the cluster has those listed: all, or if one cannot be reached, none.
// A task that has its old address, and still answers, keeps all that it holds.
func (c *Cluster) Update(ctx context.Context, jobs Jobs) error { return c.impl.Update(ctx, jobs) }

// Check returns nil if the task's worker answers.
func (c *Cluster) Check(ctx context.Context, job string, task int) error {
	return c.impl.Check(ctx, job, task)
}

// Devices returns those of every task, by job and task. Their calls return before the worker has run them. Closing one
// leaves the cluster connected, and the next call here gives a new one in its place.
func (c *Cluster) Devices() (devices []customdevice.Device) { return c.impl.Devices() }

// Device returns the one of the given name, such as /job:worker/task:1/device:CPU:0.
func (c *Cluster) Device(name string) (customdevice.Device, error) { return c.impl.Device(name) }

// Replicas returns n devices for a parallel one, spread evenly over the tasks and over each one's devices. If a task is
// lost, its replicas can move to the others, and back when a worker answers at its address again. Package train does
// both, and repeats the step that failed.
func (c *Cluster) Replicas(n int) (devices []customdevice.Device) { return c.impl.Replicas(n) }

// Kernels returns what cpu.Kernels says on each task, or in lower case the type of its devices if they are no CPUs.
//
// Releases of lockstep may round differently. If the job mixes revisions of the arithmetic, each name ends in its own, as
// avx2/r1 does. A task has several names, joined by +, if its worker has come back as another, or if this process has
// computed for it or beside it in another revision. The cluster logs a warning of any mix that can change a result.
func (c *Cluster) Kernels() (names []string) { return c.impl.Kernels() }

// Close fails the steps that are using the cluster, and has the workers free all that it has on them.
func (c *Cluster) Close() error { return c.impl.Close() }
