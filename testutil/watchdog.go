package testutil

import (
	"context"
	"errors"
	"time"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/tensor"
)

// patience is how long a suite waits for progress before it counts what it tests as stuck.
const patience = 30 * time.Second

var errStuck = tensor.Errorf(tensor.DeadlineExceeded, "nothing happened for %v", patience)

type watchdogKey struct{}

// watched cancels a check that makes no progress, and abandons one that outlasts its context.
func watched(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(patience, func() { cancel(errStuck) })
	defer watchdog.Stop()
	done := make(chan error, 1)
	go func() {
		err := guard.ErrGoexit
		defer func() { done <- err }()
		defer guard.Recover(&err)
		err = check(context.WithValue(ctx, watchdogKey{}, watchdog))
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(patience):
		return errors.New("a call went on after its context had ended")
	}
}

// progressed gives a watched check more time.
func progressed(ctx context.Context) { ctx.Value(watchdogKey{}).(*time.Timer).Reset(patience) }
