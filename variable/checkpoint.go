package variable

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

const (
	wholeFormat = "1"
	partsFormat = "2" // see parts.go

	defaultKept   = 3
	fetchAttempts = 3

	// Keys of the metadata. The caller's own follow a prefix, so that none can collide with ours.
	formatKey = "lockstep.format"
	stepKey   = "lockstep.step"
	partsKey  = "lockstep.parts"
	partKey   = "lockstep.part" // in a part, the name that it was saved under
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
// and a checksum, so it is there whole or not at all. Sharded variables lie in further files that it lists, one for each
// process, and restore on any number of replicas, sharded or not. One job at a time may save to a store: see [Checkpoints.Lock].
type Checkpoints struct {
	store   Store
	keep    int
	logger  *slog.Logger
	damaged sync.Map // the steps that Restore has passed over

	background atomic.Pointer[chan struct{}] // closed once the latest StartSave has ended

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

func (c *Checkpoints) warn(ctx context.Context, message string, err error) {
	cmp.Or(c.logger, slog.Default()).WarnContext(ctx, message, "cause", err)
}

func (c *Checkpoints) list(ctx context.Context) ([]string, error) {
	names, err := c.store.List(ctx)
	if err != nil {
		return nil, fmt.Errorf("listing the checkpoints: %w", tensorfile.Unreadable(err))
	}
	return names, nil
}

// steps returns those of the store's checkpoints, oldest first.
func (c *Checkpoints) steps(ctx context.Context) ([]int, error) {
	names, err := c.list(ctx)
	return stepsAmong(names), err
}

func stepsAmong(names []string) (steps []int) {
	for _, name := range names {
		step, err := strconv.Atoi(strings.TrimSuffix(strings.TrimPrefix(name, namePrefix), nameSuffix))
		if err == nil && step >= 0 && name == nameOf(step) {
			steps = append(steps, step)
		}
	}
	slices.Sort(steps)
	return steps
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
		err = in.readFile(name, func(name string) (io.ReadCloser, error) { return c.store.Open(ctx, name) })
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
	version := metadata[formatKey]
	if metadata[partKey] != "" {
		return Checkpoint{}, invalid.Argument("it is only a part of a checkpoint; name the file beside it that begins with %q", namePrefix)
	}
	if version != wholeFormat && version != partsFormat || err != nil || step < 0 {
		return Checkpoint{}, tensor.Errorf(tensor.FailedPrecondition,
			"the checkpoint has format %q and step %q, and this version of lockstep reads formats up to %s; upgrade it", version, metadata[stepKey], partsFormat)
	}
	return Checkpoint{Name: name, Step: step, Metadata: unprefixed(metadata)}, nil
}
