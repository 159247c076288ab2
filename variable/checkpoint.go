package variable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

const (
	formatVersion = "1"
	defaultKept   = 3
	fetchAttempts = 3

	// Keys of the metadata. The caller's own follow a prefix, so that none can collide with ours.
	formatKey = "lockstep.format"
	stepKey   = "lockstep.step"
	ownPrefix = "user."

	namePrefix, nameSuffix = "checkpoint-", ".safetensors"

	// The other files that a store holds while a job runs.
	probeName, lockName = ".lockstep-probe", ".lockstep-lock"
)

// A Checkpoint describes one saved state.
type Checkpoint struct {
	Name     string // in its store
	Step     int
	Metadata map[string]string
}

// Checkpoints saves the states of one job, and restores the newest. Each is one safetensors file with a format version
// and a checksum, so it is there whole or not at all. One job at a time may save to a store: see [Checkpoints.Lock].
type Checkpoints struct {
	store   Store
	keep    int
	logger  *slog.Logger
	damaged sync.Map // the steps that Restore has passed over

	mu    sync.Mutex // guards claim, and is held throughout a save, so that those of one job never overlap
	claim *claim     // nil unless the store is locked
}

// A CheckpointOption configures Checkpoints.
type CheckpointOption func(*checkpointSettings)

type checkpointSettings Checkpoints // so that no option can be applied to one that is in use

// WithNewestKept sets how many checkpoints a save leaves. The default is 3, and 0 keeps all.
func WithNewestKept(count int) CheckpointOption {
	return func(c *checkpointSettings) { c.keep = count }
}

// WithLogger says where to warn of a checkpoint that is damaged or cannot be deleted. The default is [slog.Default].
func WithLogger(logger *slog.Logger) CheckpointOption {
	return func(c *checkpointSettings) { c.logger = logger }
}

// NewCheckpoints returns the checkpoints in a store, such as a [Folder].
func NewCheckpoints(store Store, options ...CheckpointOption) *Checkpoints {
	c := &Checkpoints{store: store, keep: defaultKept}
	option.Apply((*checkpointSettings)(c), options)
	return c
}

func (c *Checkpoints) check(ctx context.Context) error {
	if c == nil || c.store == nil || ctx == nil || c.keep < 0 {
		return invalid.Argument("checkpoints need a context, a store such as variable.Folder, and a number to keep that is not negative")
	}
	return nil
}

func nameOf(step int) string { return fmt.Sprintf("%s%09d%s", namePrefix, step, nameSuffix) }

// Save writes one snapshot of the variables as the checkpoint of a step, with any metadata, and then deletes those
// before it that are not to be kept. It deletes nothing else. On a device that spans processes, all call it and the
// first writes; all restore from the store.
func (c *Checkpoints) Save(ctx context.Context, step int, variables []*Variable, metadata map[string]string) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	if step < 0 {
		return invalid.Argument("the step is %d; checkpoints are numbered from 0", step)
	}
	all := map[string]string{formatKey: formatVersion, stepKey: strconv.Itoa(step)}
	for key, value := range metadata {
		all[ownPrefix+key] = value
	}
	return save(ctx, variables, all, inFirst(ctx, variables, func(write func(io.Writer) error) error { return c.publish(ctx, step, write) }))
}

func (c *Checkpoints) publish(ctx context.Context, step int, write func(io.Writer) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.claim == nil {
		release, err := c.exclude(func(error) {}) // only Lock promises a lock
		if err != nil {
			return err
		}
		defer release()
	}
	steps, err := c.steps(ctx)
	if err != nil {
		return err
	}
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
	if c.claim != nil {
		c.claim.saved = max(c.claim.saved, step) // before the write, which may fail after it has taken effect
	}
	if err := c.store.Write(ctx, nameOf(step), write); err != nil {
		return fmt.Errorf("saving the checkpoint of step %d: %w", step, err)
	}
	c.damaged.Delete(step)
	if err := c.prune(ctx, slices.DeleteFunc(steps, func(other int) bool { return other >= step })); err != nil {
		c.warn(ctx, "an old checkpoint was not deleted", err)
	}
	return nil
}

// prune takes the steps before the one just saved.
func (c *Checkpoints) prune(ctx context.Context, earlier []int) (err error) {
	for i := 0; c.keep > 0 && i <= len(earlier)-c.keep; i++ {
		err = errors.Join(err, c.store.Delete(ctx, nameOf(earlier[i])))
	}
	return err
}

func (c *Checkpoints) warn(ctx context.Context, message string, err error) {
	cmp.Or(c.logger, slog.Default()).WarnContext(ctx, message, "cause", err)
}

// steps returns those of the store's checkpoints, oldest first.
func (c *Checkpoints) steps(ctx context.Context) (steps []int, err error) {
	names, err := c.store.List(ctx)
	if err != nil {
		return nil, fmt.Errorf("listing the checkpoints: %w", tensorfile.Unreadable(err))
	}
	for _, name := range names {
		step, err := strconv.Atoi(strings.TrimSuffix(strings.TrimPrefix(name, namePrefix), nameSuffix))
		if err == nil && step >= 0 && name == nameOf(step) {
			steps = append(steps, step)
		}
	}
	slices.Sort(steps)
	return steps, nil
}

// ErrNoCheckpoint is what [Checkpoints.Restore] returns for a store that has none. Its code is NotFound.
var ErrNoCheckpoint = tensor.Errorf(tensor.NotFound, "there is no checkpoint; save one first")

// Restore assigns the variables from the newest sound checkpoint: all of them or, on any error, none. It warns of each
// damaged one that it passes over, and fails with DataLoss if all are. A download that keeps failing is Unavailable,
// and no reason to pass one over. It may run while another job saves.
func (c *Checkpoints) Restore(ctx context.Context, variables []*Variable, options ...LoadOption) (Checkpoint, error) {
	l, err := newLoader(variables, options)
	if err = cmp.Or(c.check(ctx), err); err != nil {
		return Checkpoint{}, err
	}
	for tried := []int(nil); ; {
		steps, listErr := c.steps(ctx)
		listErr = job.Agree(ctx, processesOf(l.variables), job.StoredSteps, fmt.Sprint(steps), listErr)
		switch {
		case listErr != nil:
			return Checkpoint{}, listErr
		case slices.Equal(steps, tried):
			if path, ok := c.store.(folder); ok && err == nil {
				err = fmt.Errorf("in %q, %w", path, ErrNoCheckpoint)
			}
			return Checkpoint{}, cmp.Or(err, ErrNoCheckpoint)
		}
		var restored Checkpoint
		restored, err = c.restoreNewest(ctx, l, steps)
		if tensor.CodeOf(err) != tensor.NotFound {
			return restored, err
		}
		tried = steps // a save has deleted it since the listing, so there is a newer one
	}
}

func (c *Checkpoints) restoreNewest(ctx context.Context, l *loader, steps []int) (restored Checkpoint, err error) {
	for _, step := range slices.Backward(steps) {
		if err != nil {
			c.warn(ctx, "falling back to the checkpoint of step "+strconv.Itoa(step), err)
		}
		restored, err = l.load(ctx, nameOf(step), func() (*intake, error) { return c.fetch(ctx, l, nameOf(step)) })
		if tensor.CodeOf(err) != tensor.DataLoss {
			return restored, err
		}
		c.damaged.Store(step, true)
	}
	return restored, cmp.Or(err, ErrNoCheckpoint)
}

// fetch tries again if a download fails. It does for damage too, which may have come about on the way: passing over a
// sound checkpoint would lose its work.
func (c *Checkpoints) fetch(ctx context.Context, l *loader, name string) (in *intake, err error) {
	for range fetchAttempts {
		in = l.newIntake(name, true)
		err = in.readFile(func() (io.ReadCloser, error) { return c.store.Open(ctx, name) })
		if code := tensor.CodeOf(err); code != tensor.Unavailable && code != tensor.DataLoss {
			break
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	return in, err
}

func checkpointOf(name string, metadata map[string]string) (Checkpoint, error) {
	step, err := strconv.Atoi(metadata[stepKey])
	if version := metadata[formatKey]; version != formatVersion || err != nil || step < 0 {
		return Checkpoint{}, tensor.Errorf(tensor.FailedPrecondition,
			"the checkpoint has format %q and step %q, and this version of lockstep reads format %s; upgrade it", version, metadata[stepKey], formatVersion)
	}
	c := Checkpoint{Name: name, Step: step, Metadata: map[string]string{}}
	for key, value := range metadata {
		if own, ok := strings.CutPrefix(key, ownPrefix); ok {
			c.Metadata[own] = value
		}
	}
	return c, nil
}
