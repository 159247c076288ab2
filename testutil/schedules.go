package testutil

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/option"
)

const (
	defaultSchedules = 50
	everyCrash       = math.MaxInt
)

// A ScheduleError is a failure of [CheckSchedules].
type ScheduleError struct {
	Seed     uint64 // reproduces it, with [WithOnlySchedule]
	Schedule string
	Err      error
}

// Error says what went wrong, and how to see it again.
func (e *ScheduleError) Error() string {
	return fmt.Sprintf("with %s: %v; reproduce it with testutil.WithOnlySchedule(%d)", e.Schedule, e.Err, e.Seed)
}

// Unwrap returns what went wrong.
func (e *ScheduleError) Unwrap() error { return e.Err }

type scheduleConfig struct {
	count   int
	crashes int
	only    []uint64
}

// A ScheduleOption configures [CheckSchedules] or [CheckCollective].
type ScheduleOption func(*scheduleConfig)

// WithSchedules sets how many schedules without a failure are tried, from 1 to 1,000. The default is 50, and 3 in
// [CheckCollective].
func WithSchedules(count int) ScheduleOption {
	return func(c *scheduleConfig) { c.count = min(max(count, 1), seedsPerCrash) }
}

// WithCrashPoints limits the number of calls at which a member is made to crash. The calls are a fixed sample, which
// begins with one call from each line of the program. By default [CheckSchedules] tries every call, and
// [CheckCollective] takes a sample that gets smaller as the algorithm makes more calls.
func WithCrashPoints(count int) ScheduleOption {
	return func(c *scheduleConfig) { c.crashes = max(count, 0) }
}

// WithOnlySchedule runs just the schedule of the given seed, after the first, which gives the results to compare with.
func WithOnlySchedule(seed uint64) ScheduleOption {
	return func(c *scheduleConfig) { c.only = []uint64{seed} }
}

// CheckSchedules runs a collective program many times, and returns a [ScheduleError] for the first run that goes
// wrong. The program is called for each member, and returns that member's result. It checks that results
// are consistent, not that they are right: have the program return an error if they are not, or use [CheckCollective].
//
// First it delays every call by seeded amounts, so that members arrive and go on in different orders: each run must
// succeed, with the same results. Then it makes each member crash at each of its calls in turn, or at a sample of them
// ([WithCrashPoints]): the run must end without a timeout or a panic, and a member that reports no error must still have
// its right result.
//
// Runs use the fake clock of testing/synctest, so the delays take no time, and a seed repeats its order of events.
// The program must make anything that it blocks on, such as a channel, anew for each run.
func CheckSchedules[Result any](t *testing.T, size int, program func(context.Context, *collective.Comm) (Result, error), options ...ScheduleOption) error {
	config := scheduleConfig{count: defaultSchedules, crashes: everyCrash}
	option.Apply(&config, options)
	p := groupProgram[Result]{t: t, size: size, member: program}
	first := p.run(schedule{})
	if err := first.failure(); err != nil {
		return p.scheduleError(first, err)
	}
	for _, seed := range config.seeds(first.log) {
		r := p.run(schedule{seed: seed})
		err := r.failure()
		if err == nil {
			err = r.differenceFrom(first)
		}
		if err != nil {
			return p.scheduleError(r, err)
		}
	}
	return nil
}

// scheduleError adds a misused buffer as a likely cause. That alone does not fail a program, whose results may not
// depend on it.
func (p groupProgram[Result]) scheduleError(r *groupRun[Result], err error) error {
	if r.injected == nil && r.hang == nil {
		if misuse := p.misusedBuffer(p.runHeld(schedule{})); misuse != nil {
			err = fmt.Errorf("%w\n%w", err, misuse)
		}
	}
	return &ScheduleError{r.seed, r.describe(), err}
}

var equalResults = cmp.Options{cmpopts.EquateNaNs(), cmp.Exporter(func(reflect.Type) bool { return true })}

// differenceFrom compares the results of the members that reported no error.
func (r *groupRun[Result]) differenceFrom(first *groupRun[Result]) error {
	for rank, got := range r.results {
		if r.errs[rank] != nil {
			continue
		}
		if diff := cmp.Diff(first.results[rank], got, equalResults); diff != "" {
			err := fmt.Errorf("member %d reported no error, but its result differs from that of the first run (-first +this):\n%s", rank, diff)
			return r.withDroppedError(rank, err)
		}
	}
	return nil
}
