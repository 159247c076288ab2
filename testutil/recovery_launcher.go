package testutil

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/tensor"
)

// A launcher starts a job's ranks, and all of them again whenever one has failed.
type launcher[Result any] struct {
	cluster Cluster
	program func(context.Context, *Rank) (Result, error)
	want    *attempt[Result] // undisturbed; nil until it has run
}

// An attempt is one start of all ranks.
type attempt[Result any] struct {
	*injector
	troubled bool // a fault of an earlier attempt was still in effect
	took     time.Duration
	results  []Result
	errs     []error // by rank; errKilled in place of whatever one that was killed has returned
}

// A jobRun is all attempts under one set of faults.
type jobRun[Result any] struct {
	attempts []*attempt[Result]
	err      error // the rule that it has broken
}

// undisturbed runs the job with no faults, and with no delays but the cluster's.
func (l *launcher[Result]) undisturbed(t *testing.T) error {
	return inBubble(t, func(ctx context.Context, s *scheduler) (err error) {
		l.want, err = l.start(ctx, s, &l.cluster, &injector{store: newStore()})
		if err != nil || l.want.succeeded() {
			return err
		}
		return l.want.failures()
	})
}

func (l *launcher[Result]) run(t *testing.T, seed uint64, faults []fault) (run jobRun[Result]) {
	random := rand.New(rand.NewPCG(seed, 2))
	cluster := l.cluster
	cluster.RankLink.Jitter += pick(random, []time.Duration{10 * time.Microsecond, 100 * time.Microsecond, time.Millisecond})
	run.err = inBubble(t, func(ctx context.Context, s *scheduler) error {
		store := newStore()
		for backoff := time.Second; ; backoff *= 2 {
			cluster := cluster // which the network of each attempt keeps
			cluster.Seed = random.Uint64()
			in := &injector{attempt: len(run.attempts), faults: faults, store: store, delays: rand.New(rand.NewPCG(cluster.Seed, 3))}
			a, err := l.start(ctx, s, &cluster, in)
			run.attempts = append(run.attempts, a)
			if err == nil {
				err = a.check(l.want)
			}
			switch {
			case err != nil:
				return fmt.Errorf("in attempt %d, %w", len(run.attempts), err)
			case a.succeeded():
				return nil
			case len(a.struck) > 0 || a.troubled:
				time.Sleep(backoff)
			case store.torn: // so the job may have nothing left to go back to
				return nil
			default:
				return fmt.Errorf("attempt %d had no fault, and still failed, so the job cannot go on: %w", len(run.attempts), a.failures())
			}
		}
	})
	return run
}

// start returns once all ranks have, with an error only if some never did. A launcher that killed those would hide a hang.
func (l *launcher[Result]) start(ctx context.Context, s *scheduler, cluster *Cluster, in *injector) (*attempt[Result], error) {
	a := &attempt[Result]{injector: in, results: make([]Result, cluster.Ranks), errs: make([]error, cluster.Ranks)}
	s.mu.Lock()
	a.troubled = s.now() <= in.store.troubleUntil && in.attempt > 0
	in.network, in.counts = newNetwork(s, cluster, in), map[counter]int{}
	simulation := newSimulation(ctx, in.network, in.store)
	in.ranks = simulation.ranks
	start, limit := s.now(), l.limit(in)
	s.mu.Unlock()
	stuck := simulation.run(func(ctx context.Context, r *Rank) (err error) {
		a.results[r.Index()], err = l.program(ctx, r)
		return err
	}, limit, func(rank int, err error) { a.errs[rank] = err })

	s.mu.Lock()
	defer s.mu.Unlock()
	a.took = s.now() - start
	in.faults = nil // messages that are still on their way set off no more
	for rank, r := range in.ranks {
		if r.isKilled() {
			a.errs[rank] = errKilled
		}
	}
	if stuck != nil {
		return a, fmt.Errorf("the job hangs: %w", stuck)
	}
	return a, nil
}

// limit leaves room for long timeouts, and yet soon ends a rank that polls for what never comes.
func (l *launcher[Result]) limit(in *injector) runLimit {
	if l.want == nil {
		return runLimit{time: horizon}
	}
	in.calmFrom = in.store.troubleUntil
	in.eventsLeft = 100_000 + 10*l.want.counts[counter{trigger: atEvent}]
	in.busy = make(chan struct{})
	return runLimit{time: 24*time.Hour + 10*l.want.took, busy: in.busy}
}

func (a *attempt[Result]) succeeded() bool { return errors.Join(a.errs...) == nil }

func (a *attempt[Result]) failures() error {
	var errs []error
	for rank, err := range a.errs {
		if err != nil {
			errs = append(errs, fmt.Errorf("rank %d: %w", rank, err))
		}
	}
	return errors.Join(errs...)
}

// check returns the first rule that the attempt has broken.
func (a *attempt[Result]) check(want *attempt[Result]) error {
	if err := firstDeparture(a.ranks, want.ranks); err != nil {
		return err
	}
	for rank, err := range a.errs {
		if err != nil {
			continue
		}
		if diff := cmp.Diff(want.results[rank], a.results[rank], equalResults); diff != "" {
			return fmt.Errorf("rank %d reported no error, but its result is not that of the undisturbed run (-undisturbed +this):\n%s", rank, diff)
		}
	}
	if err := a.checkAllOrNone(want); err != nil {
		return err
	}
	for rank, err := range a.errs {
		switch tensor.CodeOf(err) {
		case tensor.Internal:
			return fmt.Errorf("rank %d has no clear error, but a panic or the like: %w", rank, err)
		case tensor.InvalidArgument:
			return fmt.Errorf("rank %d has no clear error, but one that blames the program: %w", rank, err)
		}
	}
	return nil
}

// checkAllOrNone applies if only devices have failed, so that every rank could learn of that.
func (a *attempt[Result]) checkAllOrNone(want *attempt[Result]) error {
	if a.failedLocally || len(a.struck) == 0 || slices.ContainsFunc(a.struck, func(s strike) bool { return s.kind != DeviceFailures }) {
		return nil
	}
	failed := a.ranks[a.struck[0].counter.rank]
	for _, r := range a.ranks {
		wouldRecord := slices.ContainsFunc(want.ranks[failed.Index()].records, func(s stepRecord) bool { return s.step == r.lastStep() })
		if wouldRecord && r.lastStep() > failed.lastStep() {
			return fmt.Errorf("rank %d finished step %d, and rank %d did not; a step must fail in all ranks or in none", r.Index(), r.lastStep(), failed.Index())
		}
	}
	return nil
}

func (r jobRun[Result]) strikes() (all []strike) {
	for _, a := range r.attempts {
		all = append(all, a.struck...)
	}
	return all
}

// String tells how each rank ended in each attempt.
func (r jobRun[Result]) String() string {
	var lines []string
	for i, a := range r.attempts {
		for _, s := range a.struck {
			lines = append(lines, s.text)
		}
		for rank, err := range a.errs {
			if err != nil {
				lines = append(lines, fmt.Sprintf("attempt %d, rank %d: %v", i+1, rank, err))
			}
		}
		if a.succeeded() {
			lines = append(lines, fmt.Sprintf("attempt %d: no rank reports an error", i+1))
		}
	}
	return strings.Join(lines, "\n")
}
