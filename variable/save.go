package variable

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
)

// Save writes one snapshot of the variables as the checkpoint of a step, with any metadata, and then deletes those
// before it that are not to be kept. It deletes nothing else. On a device that spans processes, all call it. Each writes its own
// rows of the variables that are sharded, and the first writes the rest; all restore from the store.
func (c *Checkpoints) Save(ctx context.Context, step int, variables []*Variable, metadata map[string]string) error {
	save, err := c.prepare(ctx, step, variables, metadata)
	if err != nil {
		return err
	}
	return save.write(ctx)
}

// StartSave is [Checkpoints.Save], but returns once it has its snapshot, and writes that while later steps run. The channel gives
// the outcome, once; wait for it before closing the device. A later save waits for this one.
//
// Until it ends, a step that changes a variable makes a copy, so the variables take up to twice their memory.
func (c *Checkpoints) StartSave(ctx context.Context, step int, variables []*Variable, metadata map[string]string) <-chan error {
	outcome := make(chan error, 1)
	save, err := c.prepare(ctx, step, variables, metadata)
	if err != nil {
		outcome <- err
		return outcome
	}
	if save.processes != nil {
		save.processes = job.Of(joinedDevice(variables)).Aside()
	}
	done := make(chan struct{})
	c.background.Store(&done)
	go func() {
		err := guard.ErrGoexit
		defer func() {
			save.processes.Leave(err)
			close(done)
			outcome <- err
		}()
		defer guard.Recover(&err)
		err = save.write(ctx)
	}()
	return outcome
}

// A saving is a checkpoint that is yet to be written.
type saving struct {
	*Checkpoints
	*snapshot
	step     int
	metadata map[string]string
}

func (c *Checkpoints) prepare(ctx context.Context, step int, variables []*Variable, metadata map[string]string) (*saving, error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	if step < 0 {
		return nil, invalid.Argument("the step is %d; checkpoints are numbered from 0", step)
	}
	all := prefixed(metadata)
	all[formatKey], all[stepKey] = wholeFormat, strconv.Itoa(step)
	if done := c.background.Load(); done != nil {
		select {
		case <-*done:
		case <-ctx.Done(): // which fails the snapshot's step
		}
	}
	snap, err := takeSnapshot(ctx, variables)
	return &saving{c, snap, step, all}, err
}

// write releases the snapshot.
func (s *saving) write(ctx context.Context) error {
	defer s.release()
	if len(s.sharded) > 0 {
		return s.writeInParts(ctx)
	}
	return inFirst(ctx, s.processes, func() error { return s.publish(ctx, s.step, nil, s.writer(ctx, s.metadata)) })
}

// publish writes the file that makes a checkpoint count. Its parts, if it has any, have been written.
func (c *Checkpoints) publish(ctx context.Context, step int, parts []string, write func(io.Writer) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.claim == nil {
		release, err := c.exclude(func(error) {}) // only Lock promises a lock
		if err != nil {
			return err
		}
		defer release()
	}
	names, err := c.list(ctx)
	if err != nil {
		return err
	}
	steps := stepsAmong(names)
	if c.claim != nil {
		if other, found := c.claim.intruder(steps); found {
			return tensor.Errorf(tensor.FailedPrecondition,
				"another job has saved %q in %s since this one began; give each job a place of its own", nameOf(other), c.place())
		}
	}
	for _, later := range steps {
		if _, damaged := c.damaged.Load(later); later > step && !damaged {
			return tensor.Errorf(tensor.FailedPrecondition,
				"the store has %q, which would be restored in place of step %d; restore it first, delete it, or save elsewhere", nameOf(later), step)
		}
	}
	if err := c.checkShared(ctx, parts); err != nil {
		return err
	}
	if c.claim != nil {
		c.claim.saved = max(c.claim.saved, step) // before the write, which may fail after it has taken effect
	}
	if err := c.store.Write(ctx, nameOf(step), write); err != nil {
		return fmt.Errorf("saving the checkpoint of step %d: %w", step, err)
	}
	c.damaged.Delete(step)
	if err := c.prune(ctx, step, parts, names); err != nil {
		c.warn(ctx, "an old checkpoint was not deleted", err)
	}
	return nil
}

// checkShared verifies that the first process, which calls it, can open the file that each process has written.
func (c *Checkpoints) checkShared(ctx context.Context, files []string) error {
	for process, name := range files {
		err := c.find(ctx, name)
		if tensor.CodeOf(err) == tensor.NotFound {
			return tensor.Errorf(tensor.FailedPrecondition, "process %d has saved %q, but process 0 does not find it in %s; give all processes one store", process, name, c.place())
		}
		if err != nil {
			return fmt.Errorf("%q: %w", name, err)
		}
	}
	return nil
}

// find opens a file, since a listing of a network folder may be stale.
func (c *Checkpoints) find(ctx context.Context, name string) error {
	return readWith(func() (io.ReadCloser, error) { return c.store.Open(ctx, name) }, func(io.Reader) error { return nil })
}

// prune takes the checkpoint just saved with its parts, and the names that the store had before. A checkpoint goes before
// its parts do. So do the parts of saves that were cut short or replaced.
func (c *Checkpoints) prune(ctx context.Context, step int, parts, names []string) (err error) {
	earlier := slices.DeleteFunc(stepsAmong(names), func(other int) bool { return other >= step })
	isGone := map[int]bool{step: true} // an earlier checkpoint of this step has been replaced
	for i, old := range earlier {
		isGone[old] = false
		if c.keep > 0 && i <= len(earlier)-c.keep {
			deleteErr := c.store.Delete(ctx, nameOf(old))
			isGone[old], err = deleteErr == nil, errors.Join(err, deleteErr)
		}
	}
	for _, name := range names {
		of, isPart := stepOfPart(name)
		if !isPart || of > step || slices.Contains(parts, name) {
			continue
		}
		if _, known := isGone[of]; !known {
			isGone[of] = tensor.CodeOf(c.find(ctx, nameOf(of))) == tensor.NotFound
		}
		if isGone[of] {
			err = errors.Join(err, c.store.Delete(ctx, name))
		}
	}
	return err
}
