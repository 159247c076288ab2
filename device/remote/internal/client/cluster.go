package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/tensor"
)

// A Config holds a cluster's options, which the caller has checked.
type Config struct {
	Transport   transport.Config
	StartupWait time.Duration
	Logger      *slog.Logger          // nil for the default
	EditHello   func(*protocol.Hello) // so as to pass for another release; nil outside tests
}

// A Cluster is a client's connections to some workers. It is safe for concurrent use. Its exported methods are those of
// remote.Cluster, which says what they promise.
type Cluster struct {
	// Connect sets these, and they do not change.
	config   Config
	identity string          // by which workers tell this client's sessions and letters from another's
	router   *mailbox.Router // for the members of groups that are in this process
	ctx      context.Context // ends when the cluster is closed
	stop     context.CancelFunc

	updating sync.Mutex     // held throughout an update, so that only one runs at a time
	redials  sync.WaitGroup // added to under mu and only for a listed connection, so never after Close

	mu            sync.Mutex    // guards the fields below, and some of each connection's
	connections   []*connection // by job and task; the slice is replaced, and never changed
	closed        bool
	groups        map[*collective.Group]*group // of the steps that are running
	runningGroups []uint64                     // their ids, in ascending order
	lastGroup     uint64                       // the highest id so far
	replicas      []*device                    // those that can move
	lastMix       []string                     // the kernels that warnOfMix last saw
}

// Connect reaches every task, and checks that each speaks this version's protocol and defines its ops alike.
func Connect(ctx context.Context, jobs map[string][]string, config Config) (*Cluster, error) {
	c := &Cluster{config: config, identity: rand.Text(), router: mailbox.NewRouter(nil), groups: map[*collective.Group]*group{}}
	c.config.Logger = cmp.Or(c.config.Logger, slog.Default())
	c.ctx, c.stop = context.WithCancel(context.Background())
	if err := c.Update(ctx, jobs); err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

func find(connections []*connection, job string, task int) *connection {
	for _, c := range connections {
		if c != nil && c.job == job && c.task == task {
			return c
		}
	}
	return nil
}

// tasks returns a snapshot, which the caller must not change.
func (c *Cluster) tasks() []*connection {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.connections
}

func (c *Cluster) task(job string, task int) (*connection, error) {
	if found := find(c.tasks(), job, task); found != nil {
		return found, nil
	}
	return nil, tensor.Errorf(tensor.NotFound, "the cluster has no task %d of job %q; add it with Update", task, job)
}

// Check returns nil if the task's worker answers.
func (c *Cluster) Check(ctx context.Context, job string, task int) error {
	found, err := c.task(job, task)
	if err != nil {
		return err
	}
	return found.ping(cmp.Or(ctx, context.Background()))
}

// Devices returns those of every task, with a new one in place of each that has been closed.
func (c *Cluster) Devices() (devices []customdevice.Device) {
	for _, task := range c.tasks() {
		task.mu.Lock()
		for i, d := range task.devices {
			if d == nil || d.closed.Load() {
				task.devices[i] = newDevice(&placement{task, i})
			}
			devices = append(devices, task.devices[i])
		}
		task.mu.Unlock()
	}
	return devices
}

// Device returns the one of the given name, such as /job:worker/task:1/device:CPU:0.
func (c *Cluster) Device(name string) (customdevice.Device, error) {
	var registry customdevice.Registry
	if err := registry.Add(c.Devices()...); err != nil {
		return nil, err
	}
	return registry.Lookup(name)
}

// Close fails the steps that are using the cluster, and has the workers free all that it has on them.
func (c *Cluster) Close() error {
	c.mu.Lock()
	tasks := c.connections
	c.connections, c.closed = nil, true
	c.mu.Unlock()
	c.stop()
	defer c.redials.Wait()
	for _, task := range tasks {
		task.close("has been disconnected")
	}
	return nil
}
