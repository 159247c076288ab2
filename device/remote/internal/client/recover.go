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

// Recover implements [driver.Recoverer], for the devices of [Cluster.Replicas].
func (d *device) Recover(ctx context.Context) (string, error) {
	from := d.placement.Load()
	if d.origin == nil || from.conn.ping(ctx) == nil || ctx.Err() != nil {
		return "", ctx.Err()
	}
	c, cause := from.conn.cluster, context.Cause(from.conn.ctx)
	// A worker that has ended may have been restarted already. One that is silent would only cost more time.
	awaited := from.conn.restartAwaited.Swap(true)
	if !awaited && !from.conn.timedOut.Load() {
		c.awaitRedials(ctx, min(c.config.Transport.Timeout, maxRestartWait), from.conn)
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
	if !d.placement.CompareAndSwap(from, to) { // another step's recovery has moved it
		to = d.placement.Load()
	}
	d.failedReturns = 0
	return fmt.Sprintf("to %s, since %v", to.conn.address, cause), nil
}

func (c *Cluster) answering(ctx context.Context) []*connection {
	return slices.DeleteFunc(slices.Clone(c.tasks()), func(task *connection) bool { return task.ping(ctx) != nil })
}

// Return moves a replica back to its own task, with all its values, if that answers again and no step is using the
// replica. It then says what it did, and otherwise returns "". After an error the replica is where it was, and intact.
func (d *device) Return(ctx context.Context) (string, error) {
	from := d.placement.Load()
	if d.origin == nil || from.conn.job == d.origin.job && from.conn.task == d.origin.task || from.conn.err() != nil {
		return "", nil
	}
	c := from.conn.cluster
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
	if d.placement.Load() != from || d.inUseLocked() || d.failedReturns >= maxFailedReturns {
		return "", nil
	}
	if err := d.moveValuesLocked(ctx, from, to); err != nil {
		d.failedReturns++
		return "", err
	}
	d.placement.Store(to)
	return "to " + to.conn.address, nil
}

// moveValuesLocked moves all of the device's buffers, or none. It needs the mutex, and no open lane.
func (d *device) moveValuesLocked(ctx context.Context, from, to *placement) (err error) {
	ctx, step := customdevice.NewStep(ctx)
	defer step.End()
	source, target, site := newDevice(from), newDevice(to), step.NewLane()
	copies := map[*buffer]*buffer{}
	for b := range d.buffers {
		if b.placement != from { // it is lost
			continue
		}
		var t *tensor.Tensor
		var copied customdevice.Buffer
		t, err = source.Download(ctx, site, source.newBuffer(from, b.id, b.typ))
		if err == nil {
			copied, err = target.Upload(ctx, site, t)
		}
		if err != nil {
			break
		}
		copies[b] = copied.(*buffer)
	}
	sourceErr := source.Wait(ctx, site)
	targetErr := target.Wait(ctx, site)
	err = cmp.Or(step.Err(), errors.Join(err, sourceErr, targetErr))
	for b, copied := range copies {
		if err != nil {
			target.Free(copied)
			continue
		}
		b.release()
		b.placement, b.id = to, copied.id
	}
	return err
}
