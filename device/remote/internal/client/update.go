package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the cluster is closed; connect again")

// Update gives the cluster all the listed tasks, or leaves it as it was.
func (c *Cluster) Update(ctx context.Context, jobs map[string][]string) error {
	if ctx == nil {
		return invalid.Argument("connecting needs a context")
	}
	c.updating.Lock()
	defer c.updating.Unlock()
	old := c.tasks()
	next, err := c.connectAll(ctx, jobs, old)
	kept, others := old, next
	c.mu.Lock()
	if c.closed {
		err = errClosed
	}
	if err == nil {
		kept, others = next, c.connections // not old, since a redial may have replaced one meanwhile
		c.connections = next
	}
	c.mu.Unlock()
	for _, other := range others {
		if other != nil && !slices.Contains(kept, other) {
			other.closeFor(find(kept, other.job, other.task))
		}
	}
	c.warnOfMix()
	return err
}

// connectAll returns a connection for each task, which is nil if that cannot be reached. It reuses the old ones that
// still answer.
func (c *Cluster) connectAll(ctx context.Context, jobs map[string][]string, old []*connection) ([]*connection, error) {
	tasks, err := listTasks(jobs)
	if err != nil {
		return nil, err
	}
	next, errs := make([]*connection, len(tasks)), make([]error, len(tasks))
	var connecting errgroup.Group // one failure cancels no other call, so that the error names every task that is out of reach
	for i, t := range tasks {
		connecting.Go(func() error {
			next[i], errs[i] = c.reuseOrConnect(ctx, t, find(old, t.job, t.task))
			return errs[i]
		})
	}
	if connecting.Wait() != nil {
		return next, errors.Join(errs...)
	}
	return next, nil
}

func (c *Cluster) reuseOrConnect(ctx context.Context, t listedTask, old *connection) (*connection, error) {
	if old != nil && old.address == t.address && old.ping(ctx) == nil {
		return old, nil
	}
	return c.connectOnceUp(ctx, t)
}

// connectOnceUp calls a task again and again during the startup wait. A worker that answers and refuses is not called again.
func (c *Cluster) connectOnceUp(ctx context.Context, t listedTask) (*connection, error) {
	const longestPause = 2 * time.Second
	wait := c.config.StartupWait
	deadline := time.Now().Add(wait)
	for pause := transport.RedialInterval; ; pause = min(2*pause, longestPause) {
		conn, err := c.connect(ctx, t.job, t.task, t.address)
		left := time.Until(deadline)
		switch {
		case wait == 0 || !errors.Is(err, tensor.Unavailable):
			return conn, err
		case left <= 0:
			return nil, fmt.Errorf("after a wait of %v: %w", wait, err)
		case pause == transport.RedialInterval:
			c.config.Logger.InfoContext(ctx, "waiting for a worker", "address", t.address, "at_most", wait, "cause", err)
		}
		select {
		case <-time.After(min(pause, left)):
		case <-ctx.Done():
			return nil, tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w, while %s", context.Cause(ctx), err.Error())
		case <-c.ctx.Done():
			return nil, errClosed
		}
	}
}

type listedTask struct {
	taskName
	address string
}

// listTasks returns those that have an address, by job and task.
func listTasks(jobs map[string][]string) (tasks []listedTask, _ error) {
	for _, job := range slices.Sorted(maps.Keys(jobs)) {
		if _, err := customdevice.ParseName("/job:" + job + "/device:CPU:0"); err != nil || job == customdevice.LocalName("", 0).Job || strings.Contains(job, "/") {
			return nil, invalid.Argument("%q cannot name a job; use letters, digits and dashes, and not \"localhost\"", job)
		}
		for task, address := range jobs[job] {
			if address != "" {
				tasks = append(tasks, listedTask{taskName{job, task}, address})
			}
		}
	}
	return tasks, nil
}
