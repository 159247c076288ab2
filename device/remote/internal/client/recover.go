package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// maxRestartWait bounds how long replicas wait for the answer at a lost worker's address, if they can go elsewhere.
	maxRestartWait = 10 * time.Second
	// maxFailedReturns is how often a replica tries to go back to a worker that cannot take its values.
	maxFailedReturns = 3
)

// Recover implements [facts.Recoverer], for the devices of [Cluster.Replicas].
func (d *device) Recover(ctx context.Context) (string, error) {
	from := d.home.Load()
	if d.origin == nil || from.ping(ctx) == nil || ctx.Err() != nil {
		return "", ctx.Err()
	}
	c, cause := from.cluster, context.Cause(from.ctx)
	// A worker that has ended may have been restarted already. One that is silent would only cost more time.
	if !from.mourned.Swap(true) && !from.silent.Load() {
		c.awaitRedials(ctx, min(c.config.Transport.Timeout, maxRestartWait), from.connection)
	}
	survivors := c.answering(ctx)
	if len(survivors) == 0 {
		c.awaitRedials(ctx, c.config.Transport.Timeout, c.tasks()...)
		survivors = c.answering(ctx)
	}
	if len(survivors) == 0 {
		return "", cmp.Or(ctx.Err(), tensor.Errorf(tensor.Unavailable, "no worker is left; start any that have ended, and resume from a checkpoint: %w", cause))
	}
	if own := find(survivors, d.origin.job, d.origin.task); own != nil {
		survivors = []*connection{own}
	}
	to := c.leastBusy(survivors)
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.home.CompareAndSwap(from, to) { // another step's recovery has moved it
		to = d.home.Load()
	}
	d.failedReturns = 0
	return fmt.Sprintf("to %s, since %v", to.address, cause), nil
}

func (c *Cluster) answering(ctx context.Context) []*connection {
	return slices.DeleteFunc(slices.Clone(c.tasks()), func(task *connection) bool { return task.ping(ctx) != nil })
}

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

// Return moves a replica back to its own task, with all its values, if that answers again and no step is using the
// replica. It then says what it did, and otherwise returns "". After an error the replica is where it was, and intact.
func (d *device) Return(ctx context.Context) (string, error) {
	from := d.home.Load()
	if d.origin == nil || from.job == d.origin.job && from.task == d.origin.task || from.err() != nil {
		return "", nil
	}
	c := from.cluster
	own := find(c.tasks(), d.origin.job, d.origin.task)
	if own == nil {
		return "", nil
	}
	if own.err() != nil {
		c.redial(own, transport.RedialInterval)
		return "", nil
	}
	to := c.leastBusy([]*connection{own})
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.home.Load() != from || d.inUse() || d.failedReturns >= maxFailedReturns {
		return "", nil
	}
	if err := d.moveValues(ctx, from, to); err != nil {
		d.failedReturns++
		return "", err
	}
	d.home.Store(to)
	return "to " + to.address, nil
}

// moveValues moves all of the device's buffers, or none. It needs the mutex, and no open lane.
func (d *device) moveValues(ctx context.Context, from, to *home) (err error) {
	ctx, step := customdevice.NewStep(ctx)
	defer step.End()
	source, target, site := newDevice(from), newDevice(to), step.NewLane()
	copies := map[*buffer]*buffer{}
	for b := range d.buffers {
		if b.home != from { // it is lost
			continue
		}
		var t *tensor.Tensor
		var copied customdevice.Buffer
		t, err = source.Download(ctx, site, &buffer{owner: source, home: from, id: b.id, typ: b.typ})
		if err == nil {
			copied, err = target.Upload(ctx, site, t)
		}
		if err != nil {
			break
		}
		copies[b] = copied.(*buffer)
	}
	err = errors.Join(err, source.Wait(ctx, site), target.Wait(ctx, site))
	err = cmp.Or(step.Err(), err)
	for b, copied := range copies {
		if err != nil {
			target.Free(copied)
			continue
		}
		b.release()
		b.home, b.id = to, copied.id
	}
	return err
}
