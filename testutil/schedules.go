package testutil

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// A schedule's seed holds its delays in the low digits, and above them 0 or the number of a fault.
const (
	seedsPerFault    = 1000
	defaultSchedules = 50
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
	count int
	only  []uint64
}

// A ScheduleOption configures [CheckSchedules].
type ScheduleOption func(*scheduleConfig)

// WithSchedules sets how many schedules without a failure are tried, from 1 to 1,000. The default is 50.
func WithSchedules(count int) ScheduleOption {
	return func(c *scheduleConfig) { c.count = min(max(count, 1), seedsPerFault) }
}

// WithOnlySchedule runs just the schedule of the given seed, after the first, which gives the results to compare with.
func WithOnlySchedule(seed uint64) ScheduleOption {
	return func(c *scheduleConfig) { c.only = []uint64{seed} }
}

// CheckSchedules runs a collective program many times, and returns a [ScheduleError] for the first run that goes
// wrong. The program is called for each member, and returns that member's result. It checks that results
// are consistent, not that they are right: have the program return an error if they are not.
//
// First it delays every call by seeded amounts, so that members arrive and go on in different orders: each run must
// succeed, with the same results. Then it makes each member crash at each of its calls in turn: the run must end
// without a timeout or a panic, and a member that reports no error must still have its right result.
//
// Runs use the fake clock of testing/synctest, so the delays take no time, and a seed repeats its order of events.
// The program must make anything that it blocks on, such as a channel, anew for each run.
func CheckSchedules[Result any](t *testing.T, size int, program func(context.Context, *collective.Comm) (Result, error), options ...ScheduleOption) error {
	config := scheduleConfig{count: defaultSchedules}
	for _, option := range options {
		option(&config)
	}
	first := &scheduledRun[Result]{size: size, program: program}
	if err := first.check(t, nil); err != nil {
		return err
	}
	seeds := config.only
	if seeds == nil {
		for seed := 1; seed < config.count; seed++ {
			seeds = append(seeds, uint64(seed))
		}
		for rank, calls := range first.calls {
			for call := range calls {
				seeds = append(seeds, uint64((1+call*size+rank)*seedsPerFault+len(seeds)%seedsPerFault))
			}
		}
	}
	for _, seed := range seeds {
		if err := (&scheduledRun[Result]{seed: seed, size: size, program: program}).check(t, first.results); err != nil {
			return err
		}
	}
	return nil
}

type scheduledRun[Result any] struct {
	seed    uint64
	size    int
	program func(context.Context, *collective.Comm) (Result, error)

	mu       sync.Mutex
	calls    []int // by member
	results  []Result
	errs     []error
	crash    string // the call at which a member was made to fail
	timedOut error
}

var errNoReturn = errors.New("it panicked, or never returned")

func (r *scheduledRun[Result]) check(t *testing.T, want []Result) error {
	err := r.run(t)
	r.mu.Lock()
	defer r.mu.Unlock()
	schedule := "delayed calls"
	if r.crash != "" {
		schedule = r.crash
		if !slices.Contains(r.errs, errNoReturn) {
			err = r.timedOut
		}
	}
	for rank := 0; err == nil && rank < len(want); rank++ {
		if r.errs[rank] != nil {
			continue
		}
		if diff := cmp.Diff(want[rank], r.results[rank], cmpopts.EquateNaNs(), cmp.Exporter(func(reflect.Type) bool { return true })); diff != "" {
			err = fmt.Errorf("member %d reported no error, but its result differs from that of the first run (-first +this):\n%s", rank, diff)
		}
	}
	if err != nil {
		return &ScheduleError{r.seed, schedule, err}
	}
	return nil
}

func (r *scheduledRun[Result]) run(t *testing.T) (err error) {
	defer func() {
		if value := recover(); value != nil { // synctest found every goroutine blocked
			err = fmt.Errorf("the program hangs outside its collectives: %v", value)
		}
	}()
	r.calls, r.results, r.errs = make([]int, max(r.size, 0)), make([]Result, max(r.size, 0)), slices.Repeat([]error{errNoReturn}, max(r.size, 0))
	synctest.Test(t, func(t *testing.T) {
		err = collective.Run(t.Context(), r.size, func(ctx context.Context, c *collective.Comm) error {
			time.Sleep(r.delay(c.Rank(), -1))
			result, err := r.program(ctx, c)
			r.mu.Lock()
			defer r.mu.Unlock()
			r.results[c.Rank()], r.errs[c.Rank()] = result, err
			return err
		}, collective.WithHook(r.hook), collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler)))
	})
	return err
}

// delay is seldom the same twice, so that one goroutine runs at a time.
func (r *scheduledRun[Result]) delay(rank, event int) time.Duration {
	return time.Duration(rand.New(rand.NewPCG(r.seed, uint64(event+1)*uint64(r.size)+uint64(rank))).Int64N(int64(time.Second)))
}

func (r *scheduledRun[Result]) hook(rank int, call string, proceed func() error) error {
	r.mu.Lock()
	number := r.calls[rank]
	r.calls[rank]++
	crashes := r.seed/seedsPerFault == uint64(1+number*r.size+rank)
	if crashes {
		r.crash = fmt.Sprintf("member %d failing in its call %d, %s", rank, number+1, call)
	}
	r.mu.Unlock()
	if time.Sleep(r.delay(rank, 2*number)); crashes {
		return ErrInjected
	}
	err := proceed()
	if tensor.CodeOf(err) == tensor.DeadlineExceeded {
		r.mu.Lock()
		r.timedOut = err
		r.mu.Unlock()
	}
	time.Sleep(r.delay(rank, 2*number+1))
	return err
}
