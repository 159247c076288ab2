package testutil

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

// A RecoveryError is a failure of [CheckRecovery].
type RecoveryError struct {
	Seed   uint64   // reproduces the failure, with [WithOnlySeed]
	Faults []string // describes the smallest set of the seed's faults that causes it, in order
	Err    error
}

// Error says what went wrong, after which faults, and how to see it again.
func (e *RecoveryError) Error() string {
	faults := "\n\tnone: other delays of the messages and the store are enough"
	if len(e.Faults) > 0 {
		faults = "\n\t" + strings.Join(e.Faults, "\n\t")
	}
	return fmt.Sprintf("%v\nthe fewest faults that it takes:%s\nrepeat it with testutil.WithOnlySeed(%d)", e.Err, faults, e.Seed)
}

// Unwrap returns what went wrong.
func (e *RecoveryError) Unwrap() error { return e.Err }

type recoveryConfig struct {
	first uint64
	seeds int
	kinds Faults
}

// A RecoveryOption configures [CheckRecovery].
type RecoveryOption func(*recoveryConfig)

// WithSeeds sets how many seeds are tried, starting with seed 0. The default is 100.
func WithSeeds(count int) RecoveryOption {
	return func(c *recoveryConfig) { c.first, c.seeds = 0, count }
}

// WithOnlySeed runs a single seed, to reproduce a [RecoveryError], and logs its faults and each rank's errors. Keep the
// other arguments of [CheckRecovery] as they were when the seed failed.
func WithOnlySeed(seed uint64) RecoveryOption {
	return func(c *recoveryConfig) { c.first, c.seeds = seed, 1 }
}

// WithFaults chooses the kinds of fault. The default is all of them, including any that a later release adds.
func WithFaults(kinds Faults) RecoveryOption { return func(c *recoveryConfig) { c.kinds = kinds } }

// CheckRecovery tests that a job survives faults. It runs the job on a simulated cluster, first undisturbed, and then
// once for each seed with a few faults and random delays. As in [Simulate], program is called for each rank. It returns
// that rank's result, such as the bytes of its weights. When a rank has failed, all ranks are restarted, as a launcher
// would do, and find the files that they left in [Rank.Store].
//
// CheckRecovery returns a [RecoveryError] for the first seed that breaks one of these rules:
//
//   - Every rank returns, and leaves no goroutine behind.
//   - A rank that returns no error has the same result as in the undisturbed run.
//   - Each step that a rank passes to [Rank.Record] has the same bits as in the undisturbed run.
//   - No error is a panic or InvalidArgument, which would blame the program for the fault.
//   - If only a device fails, no rank records a step that failed in another rank.
//   - An attempt without faults succeeds, unless a torn write has damaged the store.
//
// The program must create all its state anew on each call. Go cannot kill a goroutine, so the program of a killed rank
// runs until it returns, with its context cancelled and with no access to the network or the store.
func CheckRecovery[Result any](t *testing.T, cluster Cluster, program func(context.Context, *Rank) (Result, error), options ...RecoveryOption) error {
	config := recoveryConfig{seeds: 100, kinds: ^Faults(0)}
	option.Apply(&config, options)
	switch {
	case t == nil || program == nil:
		return invalid.Argument("CheckRecovery needs a test and a program that are not nil")
	case config.seeds < 1:
		return invalid.Argument("WithSeeds is given %d; try at least one", config.seeds)
	}
	t.Helper()
	if err := cluster.check(); err != nil {
		return err
	}
	l := &launcher[Result]{cluster: cluster, program: program}
	if err := l.undisturbed(t); err != nil {
		return fmt.Errorf("the job fails without any fault: %w", err)
	}
	planner := newPlanner(config.kinds, cluster.Ranks, l.want.counts)
	if len(planner.forms) == 0 {
		return invalid.Argument("none of the chosen faults can strike the program; have it use Rank.Transport, Rank.Store or Rank.Device, or choose others")
	}
	var strikes, attempts, unfinished int
	for i := range config.seeds {
		seed := config.first + uint64(i)
		run := l.run(t, seed, planner.plan(seed))
		if run.err != nil {
			run = l.shrink(t, seed, run)
		}
		if config.seeds == 1 {
			t.Logf("seed %d:\n%v", seed, run)
		}
		if run.err != nil {
			return newRecoveryError(seed, run.strikes(), run.err)
		}
		strikes += len(run.strikes())
		attempts += len(run.attempts)
		if !run.attempts[len(run.attempts)-1].succeeded() {
			unfinished++
		}
	}
	t.Logf("%d seeds had %d faults in %d attempts; %d ended in an error, and the others on the undisturbed result", config.seeds, strikes, attempts, unfinished)
	return nil
}

// shrink returns a run that fails with the fewest of a failed one's faults.
func (l *launcher[Result]) shrink(t *testing.T, seed uint64, failed jobRun[Result]) jobRun[Result] {
	var faults []fault
	for _, s := range failed.strikes() {
		faults = append(faults, s.fault)
	}
	for subset := range subsets(faults) {
		if run := l.run(t, seed, subset); run.err != nil {
			return run
		}
	}
	return failed
}

func newRecoveryError(seed uint64, strikes []strike, err error) error {
	e := &RecoveryError{Seed: seed, Err: err}
	for _, s := range strikes {
		e.Faults = append(e.Faults, s.text)
	}
	return e
}
