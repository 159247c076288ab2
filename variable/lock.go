package variable

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"reflect"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
)

// A claim is one job's right to save to a store.
type claim struct {
	release func()
	known   []int // the steps that the store had at first
	saved   int   // the latest step that the job has saved, or -1
}

// Lock makes the caller the only job that may save to the store, until it calls unlock or its process ends. If another
// job is, the error is FailedPrecondition. train.Fit does this by itself; in a loop of your own, call it before Restore.
// On a device that spans processes, all call it with the variables that they will save. Readers need no lock.
//
// Jobs in other processes are kept out only by a [Folder] on a file system that has locks. Elsewhere, Save refuses once
// it finds a checkpoint that another job has saved since Lock.
func (c *Checkpoints) Lock(ctx context.Context, variables []*Variable) (unlock func(), err error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	unlock = func() {}
	processes := processesOf(variables)
	if job.IsFirst(processes) {
		err = c.lock(ctx)
		if err == nil {
			unlock = sync.OnceFunc(c.unlock)
		}
	}
	if err := job.Agree(ctx, processes, job.Locked, "", err); err != nil {
		unlock()
		return nil, err
	}
	return unlock, nil
}

func (c *Checkpoints) lock(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	release, err := c.exclude(func(err error) {
		c.warn(ctx, "the checkpoint folder cannot be locked, so a second job in it would be found out only when it saves", err)
	})
	if err != nil {
		return err
	}
	steps, err := c.steps(ctx)
	if err != nil {
		release()
		return err
	}
	c.claim = &claim{release: release, known: steps, saved: -1}
	return nil
}

func (c *Checkpoints) unlock() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.claim.release()
	c.claim = nil
}

// lockedStores holds those that a job of this process saves to.
var lockedStores sync.Map

// exclude keeps other jobs out of the store, as far as that can be done.
func (c *Checkpoints) exclude(unsupported func(error)) (release func(), err error) {
	var key any = c
	if reflect.ValueOf(c.store).Comparable() {
		key = c.store
	}
	if _, taken := lockedStores.LoadOrStore(key, true); taken {
		return nil, c.errTaken()
	}
	unlockFolder := func() {}
	if f, ok := c.store.(folder); ok {
		var taken bool
		unlockFolder, taken = f.lock(unsupported)
		if taken {
			lockedStores.Delete(key)
			return nil, c.errTaken()
		}
	}
	return func() {
		unlockFolder()
		lockedStores.Delete(key)
	}, nil
}

func (c *Checkpoints) errTaken() error {
	return tensor.Errorf(tensor.FailedPrecondition, "another job is saving its checkpoints in %s; wait for it to end, or give this job a place of its own", c.place())
}

// place names the store in an error.
func (c *Checkpoints) place() string {
	if path, ok := c.store.(folder); ok {
		return fmt.Sprintf("%q", path)
	}
	return "the store"
}

// intruder returns a step that another job has saved, past the last that this one has.
func (c *claim) intruder(steps []int) (step int, found bool) {
	for _, step := range steps {
		if _, known := slices.BinarySearch(c.known, step); step > c.saved && !known {
			return step, true
		}
	}
	return 0, false
}

// CheckWritable writes a small file to the store and deletes it, so that a job need not wait for its first save to
// learn that it cannot save. train.Fit does this before its first step. On a device that spans processes, all call it
// with the variables that they will save; if some are sharded, it also checks that they have one store.
func (c *Checkpoints) CheckWritable(ctx context.Context, variables []*Variable) error {
	err := c.check(ctx)
	if err != nil {
		return err
	}
	processes := processesOf(variables)
	allWrite := processes != nil && slices.ContainsFunc(variables, (*Variable).Sharded)
	name := probeName + "-" + rand.Text() // a store that forbids deleting may forbid replacing too
	if allWrite || job.IsFirst(processes) {
		err = c.probe(ctx, name)
		if err == nil {
			defer c.store.Delete(context.WithoutCancel(ctx), name) //nolint:errcheck // a job can save to a store that forbids deleting
		}
	}
	names, err := job.Gather(ctx, processes, job.Writable, name, err)
	if err != nil || !allWrite {
		return err
	}
	if job.IsFirst(processes) {
		err = c.checkShared(ctx, names)
	}
	// A process that has given up waiting has deleted its file, which then says nothing about the store.
	if err := job.Agree(ctx, processes, job.Writable, "", nil); err != nil {
		return err
	}
	return job.Agree(ctx, processes, job.Writable, "", err)
}

func (c *Checkpoints) probe(ctx context.Context, name string) error {
	err := c.store.Write(ctx, name, func(w io.Writer) error {
		_, err := io.WriteString(w, "This file tests that checkpoints can be saved here. It may be deleted.\n")
		return err
	})
	if err == nil {
		return nil
	}
	code := tensor.CodeOf(err)
	switch {
	case errors.Is(err, fs.ErrPermission):
		code = tensor.PermissionDenied
	case code == tensor.Unknown:
		code = tensor.FailedPrecondition
	}
	return tensor.Errorf(code, "checkpoints cannot be saved in %s (%w); make it writable, or save elsewhere", c.place(), err)
}
