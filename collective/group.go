package collective

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/guard"
)

type config ccl.Config

func (c *config) engine() *ccl.Config { return (*ccl.Config)(c) }

// An Option configures a group.
type Option func(*config)

// WithTimeout sets how long a call waits for the other members before it fails with DeadlineExceeded.
// The default is 10 minutes.
func WithTimeout(timeout time.Duration) Option {
	return func(c *config) { c.engine().SetTimeout(timeout) }
}

// WithStallWarning sets after how long a call that is still waiting logs a warning, with the missing members and
// a [Report]. The defaults are 30 seconds and, as with a nil logger, slog's default logger.
func WithStallWarning(after time.Duration, logger *slog.Logger) Option {
	return func(c *config) { c.engine().SetStallWarning(after, logger) }
}

// WithSameLine requires all members to make each collective call from the same line of the program, so that two calls
// with the same arguments cannot be mixed up. It does not apply to sends and receives, or to calls that have a
// [WithLabel]. All members must give this option.
func WithSameLine() Option { return func(c *config) { c.engine().SetSameLine() } }

// A Hook runs in place of each of a member's calls, and makes it with proceed, at most once. It can time or delay
// calls. If it returns without proceeding, the member leaves its groups with the hook's error, as if it had crashed.
type Hook func(rank int, call string, proceed func() error) error

// WithHook has hook called for every call of every member in this process, possibly at once.
func WithHook(hook Hook) Option { return func(c *config) { c.engine().SetHook(hook) } }

// A Group holds the members of one group that are in this process.
type Group ccl.Group

// NewGroup returns a group of up to 65,536 members, for callers that start the goroutines themselves.
// Each member must call [Comm.Leave] when it is done. [Run] does all that.
func NewGroup(size int, options ...Option) (*Group, error) {
	g, err := ccl.NewGroup(size, ccl.Configure(options))
	return (*Group)(g), err
}

// Member returns the member of the given rank, or nil if there is none here.
func (g *Group) Member(rank int) *Comm { return (*Comm)((*ccl.Group)(g).Member(rank)) }

// Run calls member on size goroutines, as one group, and waits for them all. It returns the error of the first
// that fails, with its rank. A panic counts as a failure.
func Run(ctx context.Context, size int, member func(context.Context, *Comm) error, options ...Option) error {
	g, err := NewGroup(size, options...)
	if err != nil {
		return err
	}
	comms := make([]*Comm, size)
	for rank := range comms {
		comms[rank] = g.Member(rank)
	}
	return run(ctx, comms, member)
}

// RunOver is [Run] with one member for each of the given transports, which it closes. They may be all of a
// group's, or just those in this process.
func RunOver(ctx context.Context, transports []Transport, member func(context.Context, *Comm) error, options ...Option) error {
	comms := make([]*Comm, 0, len(transports))
	for i, t := range transports {
		c, err := Connect(t, options...)
		if err != nil {
			for _, connected := range comms {
				connected.Leave(err)
			}
			for _, unused := range transports[i+1:] {
				if unused != nil {
					err = errors.Join(err, unused.Close())
				}
			}
			return err
		}
		comms = append(comms, c)
	}
	return run(ctx, comms, member)
}

// run records a failure before its member leaves, so that the cause comes before the Aborted errors that it brings about.
func run(ctx context.Context, comms []*Comm, member func(context.Context, *Comm) error) error {
	var (
		running sync.WaitGroup
		once    sync.Once
		first   error
	)
	for _, c := range comms {
		running.Go(func() {
			err := guard.ErrGoexit
			defer func() {
				if err == nil {
					err = c.engine().WaitAll()
				}
				if err != nil {
					once.Do(func() { first = fmt.Errorf("member %d: %w", c.Rank(), err) })
				}
				c.Leave(err)
			}()
			defer guard.Recover(&err)
			err = member(ctx, c)
		})
	}
	running.Wait()
	return first
}
