package testutil_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

var silently = collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler))

// A tally is a job that adds up a sum in each of its steps, and keeps its own checkpoints. It is the name of its bug, if it has one.
type tally string

const tallySteps = 4

func (bug tally) run(ctx context.Context, rank *testutil.Rank) (total int64, err error) {
	c, err := collective.Connect(rank.Transport(), silently)
	if err != nil {
		return 0, err
	}
	defer func() { c.Leave(err) }()
	state := make([]int64, 2) // the steps, and their total
	if c.Rank() == 0 {
		if err := bug.restore(ctx, rank.Store(), state); err != nil {
			return 0, err
		}
	}
	if err := collective.Broadcast(ctx, c, state, 0); err != nil {
		return 0, err
	}
	for state[0] < tallySteps {
		term, err := bug.step(ctx, c, state[0])
		if ctx.Err() != nil && bug == "takes a signal for the end" {
			return state[1], nil
		}
		if err != nil {
			return 0, err
		}
		state[0], state[1] = state[0]+1, state[1]+term
		if c.Rank() == 0 {
			if err := bug.save(ctx, rank.Store(), state); err != nil {
				return 0, err
			}
		}
	}
	return state[1], nil
}

func (bug tally) step(ctx context.Context, c comm, step int64) (int64, error) {
	if bug == "goes on without the slow" {
		limited, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		ctx = limited
	}
	term, err := sum(ctx, c, 1000*step+int64(c.Rank()))
	switch {
	case err == nil:
	case bug == "goes on without the slow" && errors.Is(err, tensor.DeadlineExceeded):
		return 0, nil
	case bug == "waits for a lost rank":
		<-ctx.Done()
	case bug == "panics":
		panic(err)
	case bug == "makes another call":
		return 0, tensor.Errorf(tensor.InvalidArgument, "members disagree")
	}
	return term, err
}

func (bug tally) save(ctx context.Context, store variable.Store, state []int64) error {
	write := func(name, text string) error {
		return store.Write(ctx, name, func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		})
	}
	switch bug {
	case "saves in two files":
		if err := write("steps", fmt.Sprint(state[0], " ")); err != nil {
			return err
		}
		return write("state", fmt.Sprint(state[1], " end"))
	case "takes a lock for good":
		if err := write("lock", ""); err != nil {
			return err
		}
		defer store.Delete(ctx, "lock") //nolint:errcheck // the bug
	}
	return write("state", fmt.Sprint(state[0], state[1], " end"))
}

func (bug tally) restore(ctx context.Context, store variable.Store, state []int64) error {
	names, err := store.List(ctx)
	if slices.Contains(names, "lock") {
		return errors.New("the store is locked")
	}
	if err != nil || !slices.Contains(names, "state") {
		return err
	}
	var text []byte
	for _, name := range []string{"steps", "state"} {
		file, err := store.Open(ctx, name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return err
		}
		part, err := io.ReadAll(file)
		if err != nil && bug != "trusts what it reads" {
			return err
		}
		text = append(text, part...)
	}
	_, err = fmt.Sscanf(string(text), "%d %d end", &state[0], &state[1])
	if bug == "trusts what it reads" {
		return nil
	}
	return err
}

var threeRanks = testutil.Cluster{Ranks: 3}

func TestASoundJobSurvivesEveryKindOfFault(t *testing.T) {
	for _, ranks := range []int{1, 2, 5} {
		kit.OK(t, testutil.CheckRecovery(t, testutil.Cluster{Ranks: ranks}, tally("").run, testutil.WithSeeds(kit.Size(200, 20))))
	}
}

func TestEachKindOfFaultFindsItsBugAndTheSeedRepeatsIt(t *testing.T) {
	for _, c := range []struct {
		bug    tally
		kinds  testutil.Faults
		faults int // the fewest
		want   string
	}{
		{"waits for a lost rank", testutil.Crashes, 1, "waits at testutil/recovery_test.go:"},
		{"panics", testutil.Crashes, 1, "testutil/recovery_test.go:"},
		{"makes another call", testutil.Partitions, 1, "one that blames the program"},
		{"goes on without the slow", testutil.Pauses, 1, "its result is not that of the undisturbed run"},
		{"goes on without the slow", testutil.Partitions, 1, "its result is not that of the undisturbed run"},
		{"goes on without the slow", testutil.StoreLags, 1, "its result is not that of the undisturbed run"},
		{"takes a signal for the end", testutil.Restarts, 1, "in attempt 1, rank "},
		{"saves in two files", testutil.Crashes, 1, "in attempt 2, rank 0 reported no error"},
		{"saves in two files", testutil.StoreFailures, 1, "in attempt 2, rank 0 reported no error"},
		{"takes a lock for good", testutil.StoreCuts, 1, "so the job cannot go on: rank 0: the store is locked"},
		{"trusts what it reads", testutil.TornWrites, 1, "in attempt 2, rank 0 reported no error"},
		{"trusts what it reads", testutil.StoreCuts, 2, "in attempt 2, rank 0 reported no error"},
	} {
		check := func(option testutil.RecoveryOption) error {
			return testutil.CheckRecovery(t, threeRanks, c.bug.run, testutil.WithFaults(c.kinds), option)
		}
		err := check(testutil.WithSeeds(1000))
		found, ok := errors.AsType[*testutil.RecoveryError](err)
		if !ok || len(found.Faults) != c.faults || !strings.Contains(err.Error(), c.want) {
			t.Errorf("a job that %s: got %v, want %d faults and %q", c.bug, err, c.faults, c.want)
			continue
		}
		kit.Equal(t, fmt.Sprint(check(testutil.WithOnlySeed(found.Seed))), err.Error())
	}
}

func TestAComplementLeavesKindsOfFaultOut(t *testing.T) {
	const damaging = testutil.TornWrites | testutil.StoreCuts
	kit.OK(t, testutil.CheckRecovery(t, threeRanks, tally("trusts what it reads").run, testutil.WithFaults(^damaging)))
	err := testutil.CheckRecovery(t, threeRanks, tally("trusts what it reads").run, testutil.WithFaults(^testutil.StoreCuts))
	mentions(t, err, "rank 0 reported no error")
}

func TestALongOutageLosesTheConnection(t *testing.T) {
	for _, kind := range []testutil.Faults{testutil.Crashes, testutil.Pauses, testutil.Partitions} {
		var silences atomic.Int64
		kit.OK(t, testutil.CheckRecovery(t, threeRanks, func(ctx context.Context, rank *testutil.Rank) (int64, error) {
			total, err := tally("").run(ctx, rank)
			if err != nil && strings.Contains(err.Error(), "has not answered for 30s") {
				silences.Add(1)
			}
			return total, err
		}, testutil.WithFaults(kind), testutil.WithSeeds(15)))
		kit.Equal(t, silences.Load() > 0, true)
	}
}

func TestAJobThatTrustsAListingFailsOnALaggingStore(t *testing.T) {
	err := testutil.CheckRecovery(t, testutil.Cluster{Ranks: 1}, func(ctx context.Context, rank *testutil.Rank) ([]string, error) {
		if err := tally("").save(ctx, rank.Store(), []int64{1, 1}); err != nil {
			return nil, err
		}
		return rank.Store().List(ctx)
	}, testutil.WithFaults(testutil.StoreLags))
	if err == nil || !strings.Contains(err.Error(), "listings leave out new files") {
		t.Errorf("got %v", err)
	}
}

func TestAJobThatDependsOnTimingNeedsNoFault(t *testing.T) {
	err := testutil.CheckRecovery(t, threeRanks, func(ctx context.Context, rank *testutil.Rank) (first int, err error) {
		if rank.Index() > 0 {
			return 0, rank.Transport().Send(ctx, 0, nil, nil)
		}
		first, _, err = rank.Transport().Receive(ctx, nil)
		return first, err
	})
	found, ok := errors.AsType[*testutil.RecoveryError](err)
	if !ok || found.Faults != nil || !strings.Contains(err.Error(), "none: other delays") {
		t.Errorf("got %v", err)
	}
}

// counting returns a job that adds 1 to a weight and a momentum in each step, until afterStep says that it is the last. It saves only
// the weight.
func counting(afterStep func(rank *testutil.Rank, step int, both []*variable.Variable) (goOn bool, _ error)) func(context.Context, *testutil.Rank) (bool, error) {
	return func(ctx context.Context, rank *testutil.Rank) (bool, error) {
		d, err := parallel.Join(ctx, rank.Transport(), []customdevice.Device{rank.Device(cpu.New(0))}, parallel.WithCollectives(silently))
		if err != nil {
			return false, err
		}
		defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
		weight, weightErr := variable.New(ctx, d, "weight", 0.0)
		momentum, momentumErr := variable.New(ctx, d, "momentum", 0.0)
		if err := errors.Join(weightErr, momentumErr); err != nil {
			return false, err
		}
		checkpoints, saved := variable.NewCheckpoints(rank.Store()), []*variable.Variable{weight}
		restored, err := checkpoints.Restore(ctx, saved)
		if errors.Is(err, variable.ErrNoCheckpoint) {
			err = nil
		}
		for step, goOn := restored.Step+1, true; err == nil && goOn; step++ {
			err = ops.Run(ctx, d, func(s *ops.Scope) error {
				weight.AssignAdd(s, ops.Const(s, 1.0))
				momentum.AssignAdd(s, ops.Const(s, 1.0))
				return nil
			})
			if err == nil {
				goOn, err = afterStep(rank, step, []*variable.Variable{weight, momentum})
			}
			if err == nil && (goOn || step == 3) { // a job that ends there can be restarted after its end
				err = checkpoints.Save(ctx, step, saved, nil)
			}
		}
		return true, err
	}
}

func TestARecordNamesTheFirstStepAndVariableThatDiffer(t *testing.T) {
	err := testutil.CheckRecovery(t, threeRanks, counting(func(rank *testutil.Rank, step int, both []*variable.Variable) (bool, error) {
		return step < 4, rank.Record(step, both)
	}), testutil.WithFaults(testutil.DeviceFailures))
	found, ok := errors.AsType[*testutil.RecoveryError](err)
	if !ok || len(found.Faults) != 1 {
		t.Fatalf("got %v", err)
	}
	t.Log(err)
	var step int
	kit.Must(fmt.Sscanf(found.Err.Error(), `in attempt 2, after step %d, rank 0 has other bits than in the undisturbed run, first in variable "momentum"`, &step))
	kit.Equal(t, strings.Contains(found.Faults[0], fmt.Sprintf("after step %d: device 0 of rank", step-1)), true)
}

func TestCheckRecoveryRefusesWhatItCannotCheck(t *testing.T) {
	idle := func(context.Context, *testutil.Rank) (int, error) { return 0, nil }
	var runs atomic.Int64
	failing := func(context.Context, *testutil.Rank) (int, error) { runs.Add(1); return 0, tensor.NotFound }
	kit.Error(t, testutil.CheckRecovery[int](t, threeRanks, nil), tensor.InvalidArgument, "not nil")
	kit.Error(t, testutil.CheckRecovery(t, testutil.Cluster{}, idle), tensor.InvalidArgument, "0 ranks")
	kit.Error(t, testutil.CheckRecovery(t, threeRanks, idle, testutil.WithSeeds(0)), tensor.InvalidArgument, "at least one")
	kit.Error(t, testutil.CheckRecovery(t, threeRanks, idle), tensor.InvalidArgument, "none of the chosen faults")
	kit.Error(t, testutil.CheckRecovery(t, threeRanks, tally("").run, testutil.WithFaults(testutil.DeviceFailures)), tensor.InvalidArgument, "Rank.Device")
	kit.Error(t, testutil.CheckRecovery(t, threeRanks, failing), tensor.NotFound, "without any fault")
	kit.Equal(t, runs.Load(), 3)
	_, err := testutil.Simulate(t, threeRanks, func(_ context.Context, rank *testutil.Rank) error { return rank.Record(1, []*variable.Variable{nil}) })
	kit.Error(t, err, tensor.InvalidArgument, "nil or zero")
}

func TestARankThatPollsForALostOneIsAHang(t *testing.T) {
	kit.SkipIfShort(t)
	err := testutil.CheckRecovery(t, testutil.Cluster{Ranks: 2}, func(ctx context.Context, rank *testutil.Rank) (bool, error) {
		if rank.Index() == 0 {
			return true, rank.Store().Write(ctx, "ready", func(io.Writer) error { return nil })
		}
		for {
			if _, err := rank.Store().Open(ctx, "ready"); !errors.Is(err, fs.ErrNotExist) {
				return true, err
			}
			time.Sleep(10 * time.Millisecond)
		}
	}, testutil.WithFaults(testutil.StoreCuts))
	kit.Error(t, err, tensor.DeadlineExceeded, "the job hangs: ranks [1] had not returned after far more", "rank 1 waits at testutil/recovery_test.go:")
}

// leftBehind may never end, which TestMain allows.
func leftBehind(done <-chan struct{}) { <-done }

func TestAGoroutineThatAFaultLeavesBehindIsNamed(t *testing.T) {
	err := testutil.CheckRecovery(t, threeRanks, func(ctx context.Context, rank *testutil.Rank) (int64, error) {
		done := make(chan struct{})
		go leftBehind(done)
		total, err := tally("").run(ctx, rank)
		if err == nil {
			close(done)
		}
		return total, err
	})
	kit.Error(t, err, tensor.FailedPrecondition, "a goroutine is left blocked", "waits at testutil/recovery_test.go:")
}

func TestAJobThatForgetsThatItHasStoppedIsToldSo(t *testing.T) {
	err := testutil.CheckRecovery(t, threeRanks, counting(func(rank *testutil.Rank, step int, _ []*variable.Variable) (bool, error) {
		return step < 3, rank.Record(step, nil)
	}), testutil.WithFaults(testutil.StoreFailures))
	if err == nil || !strings.Contains(err.Error(), "goes on to step 4, and in the undisturbed run it ends after step 3") {
		t.Errorf("got %v", err)
	}
}

func TestRanksMayRecordDifferentSteps(t *testing.T) {
	kit.OK(t, testutil.CheckRecovery(t, threeRanks, counting(func(rank *testutil.Rank, step int, _ []*variable.Variable) (bool, error) {
		if step%(rank.Index()+1) != 0 {
			return step < 6, nil
		}
		return step < 6, rank.Record(step, nil)
	}), testutil.WithFaults(testutil.DeviceFailures), testutil.WithSeeds(30)))
}
