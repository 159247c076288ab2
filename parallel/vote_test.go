package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/spin"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

const timeout = time.Minute

// A fault holds back the nth message on one link, and so those behind it. It loses the message if the delay is 0.
type fault struct {
	from, to, nth int
	delay         time.Duration
}

// A faultyTransport counts what it sends while it is armed, and applies its fault to that.
type faultyTransport struct {
	collective.Transport
	fault fault
	armed atomic.Bool

	mu       sync.Mutex
	sent     map[int]int // by receiver
	holding  bool
	held     [][]byte
	released sync.WaitGroup
}

func (f *faultyTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.armed.Load() {
		f.sent[to]++
	}
	switch hit := f.armed.Load() && f.fault == (fault{f.Rank(), to, f.sent[to], f.fault.delay}); {
	case hit && f.fault.delay == 0:
		return nil
	case hit:
		f.holding = true
		f.released.Go(f.release)
	}
	if f.holding && to == f.fault.to {
		f.held = append(f.held, slices.Concat(header, payload))
		return nil
	}
	return f.Transport.Send(ctx, to, header, payload)
}

func (f *faultyTransport) release() {
	time.Sleep(f.fault.delay)
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, message := range f.held {
		_ = f.Transport.Send(context.Background(), f.fault.to, message, nil) // the receiver may have gone
	}
	f.holding = false
}

func (f *faultyTransport) Close() error {
	f.released.Wait()
	return f.Transport.Close()
}

// The queue of a parking device does not spin, which takes real time before the fake clock can move.
type parking struct {
	*cpu.Device
	spin.OptOut
}

// withFault runs a program on processes of one replica each, and returns their transports.
func withFault(t *testing.T, size int, f fault, program func(d customdevice.Device, own *faultyTransport)) (all []*faultyTransport) {
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		quietly := collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler))
		group := parallel.WithCollectives(collective.WithTimeout(timeout), quietly)
		for _, transport := range testutil.MemoryTransports(size) {
			own := &faultyTransport{Transport: transport, fault: f, sent: map[int]int{}}
			all = append(all, own)
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), own, []customdevice.Device{parking{Device: cpu.New(0)}}, group))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				program(d, own)
			})
		}
		processes.Wait()
	})
	return all
}

// An outcome is what a process has seen of one step.
type outcome struct {
	before int64 // the counter that the step read
	err    error
}

const (
	stepsInARun = 6
	faultyStep  = 1
)

// countWith adds a power of ten to a mirrored counter in each step, whatever became of the last. So the counter shows
// which steps a process has committed.
func countWith(t *testing.T, size int, f fault, term func(*ops.Scope, int64) ops.Handle) (outcomes [][stepsInARun]outcome, _ []*faultyTransport) {
	outcomes = make([][stepsInARun]outcome, size)
	return outcomes, withFault(t, size, f, func(d customdevice.Device, own *faultyTransport) {
		ctx := context.Background()
		counter := kit.Must(variable.New(ctx, d, "counter", int64(0)))
		for step, power := 0, int64(1); step < stepsInARun; step, power = step+1, power*10 {
			own.armed.Store(step == faultyStep)
			o := &outcomes[own.Rank()][step]
			o.err = ops.Run(ctx, d, func(s *ops.Scope) error {
				before, err := counter.Read(s).Read(ctx)
				if err != nil {
					return err
				}
				o.before = kit.Must(tensor.View[int64](before))[0]
				counter.AssignAdd(s, term(s, power))
				return nil
			})
		}
	})
}

// checkOutcomes reports whether the processes' counters have parted.
func checkOutcomes(t *testing.T, f fault, outcomes [][stepsInARun]outcome) (parted bool) {
	t.Helper()
	committed := make([]int64, len(outcomes))
	for step, power := 0, int64(1); step < stepsInARun; step, power = step+1, power*10 {
		parted = slices.Min(committed) != slices.Max(committed)
		for process := range outcomes {
			switch o := outcomes[process][step]; {
			case o.before != committed[process]:
				t.Fatalf("%+v: process %d read %d in step %d, where its successes add up to %d", f, process, o.before, step, committed[process])
			case parted && o.err == nil:
				t.Fatalf("%+v: process %d went on in step %d, with the counters at %v", f, process, step, committed)
			case o.err == nil:
				committed[process] += power
			}
		}
	}
	for process := range outcomes {
		// The network has long been sound by the last step.
		if err := outcomes[process][stepsInARun-1].err; parted {
			kit.Error(t, err, tensor.FailedPrecondition, "has committed", "checkpoint")
		} else if err != nil {
			t.Fatalf("%+v: process %d cannot go on, though all have the same counter: %v", f, process, err)
		}
	}
	return parted
}

func TestNoLateOrLostMessageLetsProcessesGoOnWithDifferentValues(t *testing.T) {
	terms := map[string]func(*ops.Scope, int64) ops.Handle{
		"local": func(s *ops.Scope, n int64) ops.Handle { return ops.Const(s, n) },
		"all-reduced": func(s *ops.Scope, n int64) ops.Handle {
			return parallel.AllReduce(s, parallel.Vary(s, ops.Const(s, n)), collective.Max)
		},
		"compared by value": func(s *ops.Scope, n int64) ops.Handle {
			own := int64(parallel.Processes(s.Device()).Rank())
			return ops.Add(s, ops.Const(s, n-own), ops.Const(s, own))
		},
	}
	for name, term := range terms {
		for _, size := range kit.Size([]int{2, 3, 5}, []int{2}) {
			t.Run(fmt.Sprint(name, " on ", size), func(t *testing.T) {
				_, transports := countWith(t, size, fault{}, term)
				runs, partings := 0, 0
				for _, f := range everyFault(transports) {
					outcomes, _ := countWith(t, size, f, term)
					runs++
					if checkOutcomes(t, f, outcomes) {
						partings++
					}
					if f.delay > 0 && f.delay < timeout && outcomes[f.to][faultyStep].err != nil {
						t.Errorf("%+v: a message that came in time failed the step: %v", f, outcomes[f.to][faultyStep].err)
					}
				}
				if partings == 0 {
					t.Errorf("none of %d faults met a vote's last message", runs)
				}
			})
		}
	}
}

func everyFault(transports []*faultyTransport) (faults []fault) {
	for from, transport := range transports {
		for to, count := range transport.sent {
			for nth := 1; nth <= count; nth++ {
				for _, delay := range []time.Duration{0, timeout / 2, timeout + 10*time.Second} {
					faults = append(faults, fault{from, to, nth, delay})
				}
			}
		}
	}
	return faults
}

func TestTheCommitSendsNoRoundOfItsOwn(t *testing.T) {
	messages := func(body func(*ops.Scope, *variable.Variable) error) int {
		return withFault(t, 2, fault{}, func(d customdevice.Device, own *faultyTransport) {
			w := kit.Must(variable.New(context.Background(), d, "w", 0))
			own.armed.Store(true)
			_ = ops.Run(context.Background(), d, func(s *ops.Scope) error { return body(s, w) }) // only its messages matter
			own.armed.Store(false)
		})[0].sent[1]
	}
	committing := messages(func(s *ops.Scope, w *variable.Variable) error { w.AssignAdd(s, ops.Const(s, 1)); return nil })
	failing := messages(func(*ops.Scope, *variable.Variable) error { return errors.New("no") })
	const leaving, voting = 2, 1 // the step's two groups, of which only a failure needs to speak; a ballot with its check
	kit.Equal(t, []int{committing, failing}, []int{voting, leaving + voting})
}

func TestAConflictInOneProcessFailsTheStepInAll(t *testing.T) {
	ctx := context.Background()
	for name, disturb := range map[string]func(*variable.Variable){
		"changed": func(v *variable.Variable) {
			kit.Must(0, try(v.Device(), func(s *ops.Scope) { v.Assign(s, ops.Const(s, 2)) }))
		},
		"destroyed": func(v *variable.Variable) { v.Destroy(ctx) },
	} {
		inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
			w, local := kit.Must(variable.New(ctx, d, "w", 0)), kit.Must(variable.New(ctx, cpu.New(9), "local", 1))
			err := try(d, func(s *ops.Scope) {
				local.Read(s)
				w.Assign(s, ops.Const(s, 1))
				if process == 1 {
					disturb(local)
				}
			})
			kit.Error(t, err, map[string]error{"changed": tensor.Aborted, "destroyed": tensor.FailedPrecondition}[name], `"local"`)
			kit.Equal(t, try(d, func(s *ops.Scope) { is(t, w.Read(s), 0) }), nil)
		})
	}
}

func TestStepsOnLocalVariablesNeitherWaitForAVoteNorUndoIt(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
		ctx, local := context.Background(), cpu.New(9)
		newLocal := func(name string) *variable.Variable { return kit.Must(variable.New(ctx, local, name, 0)) }
		w := kit.Must(variable.New(ctx, d, "w", 0))
		read, added, overwritten, destroyed := newLocal("read"), newLocal("added"), newLocal("overwritten"), newLocal("destroyed")
		var meanwhile sync.WaitGroup
		meanwhile.Go(func() {
			if process == 1 {
				return
			}
			time.Sleep(time.Second) // process 0 is waiting for the other's ballot
			start := time.Now()
			kit.Equal(t, try(local, func(s *ops.Scope) { read.AssignAdd(s, ops.Const(s, 5)) }), nil)
			kit.Equal(t, try(local, func(s *ops.Scope) { overwritten.Assign(s, ops.Const(s, 7)) }), nil)
			kit.Error(t, try(local, func(s *ops.Scope) { added.AssignAdd(s, ops.Const(s, 5)) }), tensor.Aborted, `"added"`)
			destroyed.Destroy(ctx)
			kit.Equal(t, time.Since(start), 0)
		})
		kit.Equal(t, try(d, func(s *ops.Scope) {
			time.Sleep(time.Duration(process) * 2 * time.Second)
			read.Read(s)
			for _, v := range []*variable.Variable{w, added, overwritten, destroyed} {
				v.AssignAdd(s, ops.Const(s.On(v.Device()), 1))
			}
		}), nil)
		meanwhile.Wait()
		kit.Equal(t, try(d, func(s *ops.Scope) {
			is(t, w.Read(s), 1)
			is(t, added.Read(s), 1)
			is(t, overwritten.Read(s), []int{7, 1}[process])
		}), nil)
		for _, v := range []*variable.Variable{read, added, overwritten, destroyed} {
			v.Destroy(ctx)
		}
		time.Sleep(time.Second) // the processes share one history here, so the other's step keeps old values too
		kit.Equal(t, local.Memory().InUse, 0)
	})
}
