package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Config holds a cluster's options, which the caller has checked.
type Config struct {
	Transport transport.Config
	Logger    *slog.Logger          // nil for the default
	EditHello func(*protocol.Hello) // so as to pass for another release; nil outside tests
}

// A Cluster is a client's connections to some workers. It is safe for concurrent use.
type Cluster struct {
	config   Config
	identity string
	office   *mailbox.Router
	updating sync.Mutex      // held throughout an update
	ctx      context.Context // ends when the cluster is closed
	stop     context.CancelFunc
	redials  sync.WaitGroup

	mu            sync.Mutex    // guards the fields below; it is taken after a device's
	connections   []*connection // by job and task; replaced, and never changed
	closed        bool
	groups        map[*collective.Group]*group // of the steps that are running
	runningGroups []uint64                     // their ids, in order
	lastGroup     uint64
	replicas      []*device // that can move
	lastMix       []string  // of kernels
}

// Connect reaches every task, and checks that each speaks this version's protocol and defines its ops alike.
func Connect(ctx context.Context, jobs map[string][]string, config Config) (*Cluster, error) {
	c := &Cluster{config: config, identity: rand.Text(), office: mailbox.NewRouter(nil), groups: map[*collective.Group]*group{}}
	c.config.Logger = cmp.Or(c.config.Logger, slog.Default())
	c.ctx, c.stop = context.WithCancel(context.Background())
	if err := c.Update(ctx, jobs); err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the cluster is closed; connect again")

// Update adds, removes and replaces tasks, so that the cluster has those listed: all, or if one cannot be reached, none.
// A task that has its old address, and still answers, keeps all that it holds.
func (c *Cluster) Update(ctx context.Context, jobs map[string][]string) error {
	if ctx == nil {
		return invalid.Argument("connecting needs a context")
	}
	c.updating.Lock()
	defer c.updating.Unlock()
	old := c.tasks()
	next, err := c.reach(ctx, jobs, old)
	c.mu.Lock()
	if c.closed {
		err = errClosed
	}
	if err == nil {
		old, c.connections = c.connections, next // one may have been replaced meanwhile
	} else {
		old, next = next, old
	}
	c.mu.Unlock()
	for _, left := range old {
		if left != nil && !slices.Contains(next, left) {
			left.closeFor(find(next, left.job, left.task))
		}
	}
	c.warnOfMix()
	return err
}

func (c *Cluster) reach(ctx context.Context, jobs map[string][]string, old []*connection) ([]*connection, error) {
	type task struct {
		job, address string
		index        int
	}
	var tasks []task
	for _, job := range slices.Sorted(maps.Keys(jobs)) {
		if _, err := customdevice.ParseName("/job:" + job + "/device:CPU:0"); err != nil || job == customdevice.LocalName("", 0).Job || strings.Contains(job, "/") {
			return nil, invalid.Argument("%q cannot name a job; use letters, digits and dashes, and not \"localhost\"", job)
		}
		for index, address := range jobs[job] {
			if address != "" {
				tasks = append(tasks, task{job, address, index})
			}
		}
	}
	next, errs := make([]*connection, len(tasks)), make([]error, len(tasks))
	var connecting sync.WaitGroup
	for i, t := range tasks {
		connecting.Go(func() {
			if next[i] = find(old, t.job, t.index); next[i] == nil || next[i].address != t.address || next[i].ping(ctx) != nil {
				next[i], errs[i] = c.connect(ctx, t.job, t.index, t.address)
			}
		})
	}
	connecting.Wait()
	return next, errors.Join(errs...)
}

func find(connections []*connection, job string, task int) *connection {
	for _, c := range connections {
		if c != nil && c.job == job && c.task == task {
			return c
		}
	}
	return nil
}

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

// Devices returns those of every task, by job and task. Their calls return before the worker has run them. Closing one
// leaves the cluster connected, and the next call here gives a new one in its place.
func (c *Cluster) Devices() (devices []customdevice.Device) {
	for _, task := range c.tasks() {
		task.mu.Lock()
		for i, d := range task.devices {
			if d == nil || d.closed.Load() {
				task.devices[i] = newDevice(&home{task, i})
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

// Replicas returns n devices for a parallel one, spread evenly over the tasks and over each one's devices. If a task is
// lost, its replicas can move to the others, and back when a worker answers at its address again. Package train does
// both, and repeats the step that failed.
func (c *Cluster) Replicas(n int) (devices []customdevice.Device) {
	c.mu.Lock()
	defer c.mu.Unlock()
	load := c.load()
	for i := 0; i < n && len(c.connections) > 0; i++ {
		task := c.connections[i*min(n, len(c.connections))/n]
		d := newDevice(&home{task, load[task] % len(task.devices)})
		d.origin, d.buffers = &taskName{task.job, task.task}, map[*buffer]bool{}
		c.replicas, devices = append(c.replicas, d), append(devices, d)
		load[task]++
	}
	return devices
}

// load counts the replicas on each task. It needs the mutex.
func (c *Cluster) load() map[*connection]int {
	c.replicas = slices.DeleteFunc(c.replicas, func(d *device) bool { return d.closed.Load() })
	load := map[*connection]int{}
	for _, d := range c.replicas {
		load[d.home.Load().connection]++
	}
	return load
}

// leastBusy returns the next device of the task that has the fewest replicas.
func (c *Cluster) leastBusy(tasks []*connection) *home {
	c.mu.Lock()
	defer c.mu.Unlock()
	load := c.load()
	task := slices.MinFunc(tasks, func(a, b *connection) int { return load[a] - load[b] })
	return &home{task, load[task] % len(task.devices)}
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
