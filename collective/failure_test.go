package collective_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

var errBroken = errors.New("broken")

func worksAgain(ctx context.Context, t *testing.T, c comm) error {
	values := slices.Repeat([]int32{int32(c.Rank() + 5)}, 20_000)
	err := collective.Broadcast(ctx, c, values, 0)
	kit.Equal(t, slices.Compact(values), []int32{5})
	return err
}

func TestEveryDisagreementIsOneErrorForAllAndWritesNothing(t *testing.T) {
	t.Parallel()
	type call = func(ctx context.Context, c comm, out []float32, odd int) error
	in := []float32{1, 2, 3, 4, 5, 6}
	onEachBackend(t, func(t *testing.T, run runner) {
		for want, disagree := range map[string]call{
			"member 2 asked for all-reduce (sum) of float32[5]": func(ctx context.Context, c comm, out []float32, odd int) error {
				return collective.AllReduce(ctx, c, out[odd:], in[odd:], collective.Sum)
			},
			"float32[3,2]": func(ctx context.Context, c comm, out []float32, odd int) error {
				shaped := func(v []float32) []*tensor.Tensor { return []*tensor.Tensor{kit.Must(tensor.Wrap(v, 2+odd, 3-odd))} }
				return collective.AllReduceTensors(ctx, c, shaped(out), shaped(in), collective.Sum)
			},
			"int32[6]": func(ctx context.Context, c comm, out []float32, odd int) error {
				if odd == 1 {
					return collective.Broadcast(ctx, c, make([]int32, 6), 2)
				}
				return collective.Broadcast(ctx, c, out, 2)
			},
			"(product)": func(ctx context.Context, c comm, out []float32, odd int) error {
				return collective.AllReduce(ctx, c, out, in, collective.Sum+collective.Reduction(odd))
			},
			"member 2 asked for barrier": func(ctx context.Context, c comm, out []float32, odd int) error {
				if odd == 1 {
					return collective.Barrier(ctx, c)
				}
				_, err := collective.AllGather(ctx, c, out, in[:1])
				return err
			},
			"(sum, root 1)": func(ctx context.Context, c comm, out []float32, odd int) error {
				return collective.Reduce(ctx, c, out, in, collective.Sum, odd)
			},
			`labelled "b"`: func(ctx context.Context, c comm, out []float32, odd int) error { // issued in opposite orders
				labels := []string{"w", "b"}
				first := collective.AllReduce(ctx, c, out, in, collective.Sum, collective.WithLabel(labels[odd]))
				kit.Error(t, collective.AllReduce(ctx, c, out, in, collective.Sum, collective.WithLabel(labels[1-odd])), tensor.InvalidArgument)
				return first
			},
			"([1,2,3,0])": func(ctx context.Context, c comm, out []float32, odd int) error {
				_, err := collective.Permute(ctx, c, out, in, collective.Shift(4, odd))
				return err
			},
			"overlaps another buffer in part": func(ctx context.Context, c comm, out []float32, odd int) error {
				return collective.AllReduce(ctx, c, out[:3], out[3-odd:][:3], collective.Sum)
			},
			"root 9 is not a rank": func(ctx context.Context, c comm, out []float32, odd int) error {
				return collective.Broadcast(ctx, c, out, 9*odd)
			},
		} {
			var texts [4]string
			promptly(t, run, len(texts), func(ctx context.Context, c comm) error {
				out := make([]float32, 6)
				err := disagree(ctx, c, out, map[int]int{2: 1}[c.Rank()])
				kit.Error(t, err, tensor.InvalidArgument, want, "members 0-1, 3 asked", "failure_test.go:")
				kit.Equal(t, out, make([]float32, 6))
				texts[c.Rank()] = err.Error()
				return worksAgain(ctx, t, c)
			})
			kit.Equal(t, len(slices.Compact(texts[:])), 1)
		}
	})
}

// Two members in shared memory compare a small all-reduce by a short signature alone.
func TestTwoMembersThatDisagreeOnASmallAllReduceWriteNothing(t *testing.T) {
	t.Parallel()
	sum := func(ctx context.Context, c comm, length int, reduction collective.Reduction, options ...collective.CallOption) error {
		dst := make([]float32, length)
		err := collective.AllReduce(ctx, c, dst, slices.Repeat([]float32{1}, length), reduction, options...)
		kit.Equal(t, dst, make([]float32, length))
		return err
	}
	for name, other := range map[string]member{
		"length":    func(ctx context.Context, c comm) error { return sum(ctx, c, 2, collective.Sum) },
		"reduction": func(ctx context.Context, c comm) error { return sum(ctx, c, 1, collective.Max) },
		"label": func(ctx context.Context, c comm) error {
			return sum(ctx, c, 1, collective.Sum, collective.WithLabel("a"))
		},
		"type": func(ctx context.Context, c comm) error {
			return collective.AllReduce(ctx, c, []int32{0}, []int32{1}, collective.Sum)
		},
		"output": func(ctx context.Context, c comm) error {
			return collective.AllReduce(ctx, c, nil, []float32{1}, collective.Sum)
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.OK(t, collective.Run(t.Context(), 2, func(ctx context.Context, c comm) error {
				if c.Rank() == 0 {
					kit.Error(t, sum(ctx, c, 1, collective.Sum), tensor.InvalidArgument)
				} else {
					kit.Error(t, other(ctx, c), tensor.InvalidArgument)
				}
				return nil
			}))
		})
	}
}

func TestAMemberThatEndsFailsThoseWaitingAtOnce(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		for want, end := range map[string]func() error{
			"member 1 finished":       func() error { return nil },
			"member 1 failed: broken": func() error { return errBroken },
			"member 1 failed: panic":  func() error { panic(errBroken) },
		} {
			start := time.Now()
			err := run(t.Context(), 5, func(ctx context.Context, c comm) error {
				sub := kit.Must(collective.Split(ctx, c, 0, 0))
				switch c.Rank() {
				case 1:
					time.Sleep(time.Second)
					return end()
				case 2:
					kit.Error(t, collective.Receive(ctx, c, []bool{}, 1), tensor.Aborted, want)
				case 3:
					kit.Error(t, collective.Barrier(ctx, sub), tensor.Aborted, want)
				case 4:
					time.Sleep(2 * time.Second)
					start := time.Now()
					kit.Error(t, collective.Barrier(ctx, c), tensor.Aborted)
					kit.Equal(t, time.Since(start), 0)
					return nil
				default:
					kit.Error(t, collective.Barrier(ctx, c), tensor.Aborted, want)
				}
				kit.Equal(t, time.Since(start), time.Second)
				time.Sleep(time.Millisecond) // so that nobody is blamed for leaving first
				return nil
			})
			kit.Equal(t, errors.Is(err, errBroken), strings.Contains(want, "failed"))
		}
	})
}

// logLines is a log that members can share.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) { l <- string(p); return len(p), nil }

func TestALateMemberIsWaitedForThenLoggedAndAtLastNamed(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		log := make(logLines, 100)
		kit.OK(t, run(t.Context(), 4, func(ctx context.Context, c comm) error {
			kit.OK(t, collective.Barrier(ctx, c, collective.WithLabel("before")))
			for _, lateness := range []time.Duration{time.Minute, 11 * time.Minute} {
				if c.Rank()%2 == 1 {
					time.Sleep(lateness)
				}
				if err := collective.Barrier(ctx, c); lateness == time.Minute {
					kit.OK(t, err)
				} else {
					kit.Error(t, err, tensor.DeadlineExceeded, "10m0s", "without members 1, 3")
				}
			}
			return worksAgain(ctx, t, c)
		}, collective.WithStallWarning(30*time.Second, slog.New(slog.NewTextHandler(log, nil)))))
		line := <-log
		for _, want := range []string{`missing="[1 3]"`, "member 0 waits in barrier at collective/failure_test.go", `member 1 is running its own code; its last call was barrier labelled \"before\"`} {
			if !strings.Contains(line, want) {
				t.Errorf("the log %s lacks %s", line, want)
			}
		}
	})
}

func TestAReportCanBeHadAtAnyTime(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		kit.OK(t, run(t.Context(), 3, func(ctx context.Context, c comm) error {
			switch c.Rank() {
			case 1:
				return collective.Receive(ctx, c, make([]int8, 3), 0)
			case 0:
				time.Sleep(time.Second)
				lines := strings.Split(c.Report(ctx).String(), "\n")
				kit.Equal(t, []string{lines[0], lines[1][:45], lines[2]},
					[]string{"member 0 is running its own code", "member 1 waits in receive (from 0) of int8[3]", "member 2 has finished"})
				return collective.Send(ctx, c, make([]int8, 3), 1)
			}
			return nil
		}))
	})
}

func TestADeadlockInOneProcessFailsAtOnceWithItsCycle(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		promptly(t, collective.Run, 3, func(ctx context.Context, c comm) error {
			next := (c.Rank() + 1) % 3
			kit.Error(t, collective.Receive(ctx, c, []bool{}, next), tensor.FailedPrecondition,
				"member 0 waits for member 1 in receive (from 1)", "member 2 waits for member 0")

			var pairs [3]comm // pair i leaves member i out
			for out := range pairs {
				pairs[out] = kit.Must(collective.Split(ctx, c, map[int]int{out: -1}[c.Rank()], 0))
			}
			kit.Error(t, collective.Barrier(ctx, pairs[next]), tensor.FailedPrecondition, "member 0 waits for member 2 in barrier", "member 1 waits for member 0")

			pending := collective.Start(c, func(c comm) error { return collective.Send(ctx, c, []bool{}, next) })
			kit.Error(t, pending.Wait(), tensor.FailedPrecondition, "deadlock")
			return worksAgain(ctx, t, c)
		})
	})
}

func TestACancelledCallFailsEverywhereAndLeavesNothingStale(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		kit.OK(t, run(t.Context(), 3, func(ctx context.Context, c comm) error {
			own, cancel := context.WithTimeout(ctx, []time.Duration{time.Second, time.Hour, time.Hour}[c.Rank()])
			defer cancel()
			if c.Rank() == 2 {
				time.Sleep(2 * time.Second) // it comes after the others have gone on
			}
			values := slices.Repeat([]int32{int32(c.Rank())}, 20_000)
			first := collective.Start(c, func(c comm) error { return collective.Barrier(ctx, c) })
			for range 2 { // on member 0 the first is queued behind the barrier, and the second is cancelled from the start
				kit.Error(t, collective.Broadcast(own, c, values, 0), tensor.DeadlineExceeded, "member 0 gave up")
			}
			kit.OK(t, first.Wait())
			kit.Equal(t, slices.Compact(values), []int32{int32(c.Rank())})
			return worksAgain(ctx, t, c)
		}))
	})
}

// Over a transport the cause of a departure arrives as text, in which errors.Is finds nothing.
func TestACallWhoseContextHasEndedWrapsItsCauseAndNotOnlyAPeersEcho(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		for name, end := range map[string]func(context.Context, comm){
			"leaves":   func(ctx context.Context, c comm) { c.Leave(context.Cause(ctx)) },
			"gives up": func(ctx context.Context, c comm) { kit.Error(t, collective.Barrier(ctx, c), tensor.Canceled) },
		} {
			ended, cancel := context.WithCancelCause(t.Context())
			cancel(errBroken)
			kit.OK(t, run(t.Context(), 3, func(_ context.Context, c comm) error {
				if c.Rank() == 2 {
					end(ended, c)
					return nil
				}
				time.Sleep(time.Second)
				if err := collective.Barrier(ended, c); !errors.Is(err, errBroken) {
					t.Errorf("when a peer %s first, member %d gets %v", name, c.Rank(), err)
				}
				return nil
			}))
		}
	})
}

// tripwire calls trip before one of its sends, and fails it if that does.
type tripwire struct {
	collective.Transport
	left atomic.Int64
	trip func() error
}

func (w *tripwire) Send(ctx context.Context, to int, header, payload []byte) error {
	if w.left.Add(-1) == 0 {
		if err := w.trip(); err != nil {
			return err
		}
	}
	return w.Transport.Send(ctx, to, header, payload)
}

func TestAFailureAtAnyMessageLeavesTheBuffersAloneAndTheGroupUsable(t *testing.T) {
	t.Parallel()
	for _, owners := range kit.Size([][]int{{0, 1, 2}, {0, 1, 1, 2}, {0, 0, 1, 1}}, [][]int{{0, 1, 1, 2}}) {
		for _, cancels := range []bool{false, true} {
			for send, tripped := int64(1), true; tripped; send++ {
				synctest.Test(t, func(t *testing.T) { tripped = failAtSend(t, owners, send, cancels) })
				if !tripped && send < 4 {
					t.Errorf("there were only %d sends", send-1)
				}
			}
		}
	}
}

// failAtSend fails a send of end 1, or cancels its last member's call then. It reports whether the call had so many.
func failAtSend(t *testing.T, owners []int, send int64, cancels bool) (tripped bool) {
	doomed, cancel := context.WithCancel(t.Context())
	defer cancel()
	transports, size := testutil.MemoryTransports(slices.Max(owners)+1), float32(len(owners))
	wire := &tripwire{Transport: transports[1], trip: func() error { return errBroken }}
	if cancels {
		wire.trip = func() error { cancel(); time.Sleep(time.Second); return nil }
	}
	wire.left.Store(send)
	transports[1] = wire
	victim := slices.Index(append(owners, 2), 2) - 1
	kit.OK(t, overOwners(t.Context(), ccl.LatestVersion, transports, owners, func(ctx context.Context, c comm) error {
		values := slices.Repeat([]float32{1}, 1_000_000)
		err := collective.AllReduce(map[bool]context.Context{true: doomed, false: ctx}[c.Rank() == victim], c, values, values, collective.Sum)
		if err == nil && (slices.Min(values) != size || slices.Max(values) != size) {
			t.Errorf("member %d has no error and no result after send %d failed", c.Rank(), send)
		}
		clear(values) // the race detector objects if anyone still uses them
		if c.Rank() == victim {
			tripped = wire.left.Swap(0) <= 0
			if tripped && !cancels && err == nil {
				t.Errorf("member %d has no error after send %d failed", c.Rank(), send)
			}
		}
		time.Sleep(time.Minute)
		return worksAgain(ctx, t, c)
	}))
	return tripped
}

func TestAMemberThatVanishesFromATransportIsUnavailable(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		transports := testutil.MemoryTransports(3)
		time.AfterFunc(time.Second, func() { _ = transports[2].Close() })
		kit.OK(t, collective.RunOver(t.Context(), transports[:2], func(ctx context.Context, c comm) error {
			kit.Error(t, collective.Barrier(ctx, c), tensor.Unavailable, "member 2 is lost")
			return nil
		}))
	})
}

func TestMisuseIsAnOrdinaryError(t *testing.T) {
	t.Parallel()
	kit.Error(t, collective.Run(t.Context(), 0, nil), tensor.InvalidArgument, "0 members")
	kit.Error(t, collective.Run(t.Context(), 1, nil, collective.WithTimeout(0)), tensor.InvalidArgument, "positive")
	kit.Error(t, collective.Barrier(t.Context(), nil), tensor.InvalidArgument, "collective.Run")
	kit.OK(t, collective.Run(t.Context(), 1, func(ctx context.Context, c comm) error {
		_, err := collective.Scatter(ctx, c, nil, []bool{true}, 0, collective.WithCounts([]int{2}))
		kit.Error(t, err, tensor.InvalidArgument, "counts [2]")
		kit.Error(t, collective.Start(c, func(c comm) error {
			return errors.Join(collective.Barrier(ctx, c), collective.Barrier(ctx, c))
		}).Wait(), tensor.InvalidArgument, "second call")
		kit.Error(t, collective.Start(c, func(comm) error { return collective.Barrier(ctx, c) }).Wait(), tensor.FailedPrecondition, "the Comm that it passes")
		return nil
	}))
}

func TestACancelledCallIsNoDeadlock(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			if c.Rank() == 0 {
				own, cancel := context.WithCancel(ctx)
				receive := func(c comm) error { return collective.Receive(own, c, []bool{}, 1) }
				waiting, queued := collective.Start(c, receive), collective.Start(c, receive)
				synctest.Wait()
				cancel()
				kit.Error(t, queued.Wait(), tensor.Canceled)
				kit.Error(t, waiting.Wait(), tensor.Canceled)
			}
			return collective.Barrier(ctx, c)
		})
	})
}

// slowNews holds back every message but the first.
type slowNews struct {
	collective.Transport
	delay time.Duration
}

func (s *slowNews) Receive(ctx context.Context, buffer []byte) (int, int, error) {
	time.Sleep(s.delay)
	s.delay = time.Minute
	return s.Transport.Receive(ctx, buffer)
}

func TestALatecomerFailsEvenBeforeItHearsOfTheCancellation(t *testing.T) {
	t.Parallel()
	for _, call := range []member{
		func(ctx context.Context, c comm) error { return collective.Barrier(ctx, c) },
		func(ctx context.Context, c comm) error { return collective.Broadcast(ctx, c, []bool{true}, 1) },
		func(ctx context.Context, c comm) error {
			return collective.AllReduce(ctx, c, nil, []int8{}, collective.Sum)
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			transports := testutil.MemoryTransports(2)
			transports[1] = &slowNews{Transport: transports[1]}
			kit.OK(t, collective.RunOver(t.Context(), transports, func(ctx context.Context, c comm) error {
				time.Sleep(time.Duration(2*c.Rank()) * time.Second)
				own, cancel := context.WithTimeout(ctx, time.Second+time.Duration(c.Rank())*time.Hour)
				defer cancel()
				kit.Error(t, call(own, c), tensor.DeadlineExceeded, "member 0 gave up")
				time.Sleep(time.Hour) // so that nobody fails for want of a receiver
				return nil
			}, collective.WithStallWarning(time.Hour, nil)))
		})
	}
}

func TestAStartedFunctionThatFailsEarlyCannotShiftTheOrder(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			if c.Rank() == 0 {
				kit.Error(t, collective.Start(c, func(comm) error { panic(errBroken) }).Wait(), errBroken)
			}
			kit.Error(t, collective.Barrier(ctx, c), []error{tensor.FailedPrecondition, tensor.Aborted}[c.Rank()])
			return nil
		})
	})
}

func TestLeavingASubgroupEndsItsStartedCallsAndItsSends(t *testing.T) {
	t.Parallel()
	onEachBackend(t, func(t *testing.T, run runner) {
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			sub := kit.Must(collective.Split(ctx, c, 0, 0))
			if c.Rank() == 0 {
				pending := collective.Start(sub, func(c comm) error { return collective.Barrier(ctx, c) })
				sub.Leave(errBroken)
				kit.Equal(t, pending.Wait() != nil, true)
				kit.Error(t, collective.Send(ctx, sub, []bool{}, 1), tensor.FailedPrecondition, "has left")
			} else {
				kit.Error(t, collective.Receive(ctx, sub, []bool{}, 0), tensor.Aborted, "member 0 failed: broken")
			}
			return collective.Barrier(ctx, c)
		})
	})
}

func TestSubgroupsThatAreLeftHoldNoMemory(t *testing.T) {
	const splits = 1000
	onEachBackend(t, func(t *testing.T, run runner) {
		var before, after runtime.MemStats
		promptly(t, run, 2, func(ctx context.Context, c comm) error {
			for _, stats := range []*runtime.MemStats{&before, &after} {
				for range splits {
					kit.Must(collective.Split(ctx, c, 0, 0)).Leave(nil)
				}
				kit.OK(t, collective.Barrier(ctx, c))
				if c.Rank() == 0 {
					runtime.GC()
					runtime.GC() // empties the pools
					runtime.ReadMemStats(stats)
				}
				kit.OK(t, collective.Barrier(ctx, c))
			}
			return nil
		})
		if each := (int64(after.HeapAlloc) - int64(before.HeapAlloc)) / splits; each > 200 {
			t.Errorf("each split kept %d bytes", each)
		}
	})
}

func TestRunOverClosesEveryTransportEvenIfItCannotStart(t *testing.T) {
	t.Parallel()
	transports := testutil.MemoryTransports(3)
	kit.Error(t, collective.RunOver(t.Context(), transports, nil, collective.WithTimeout(0)), tensor.InvalidArgument)
	kit.Error(t, transports[0].Send(t.Context(), 2, []byte{1}, nil), tensor.Unavailable)
}

type panickingLog struct{ slog.Handler }

func (panickingLog) Enabled(context.Context, slog.Level) bool  { return true }
func (panickingLog) Handle(context.Context, slog.Record) error { panic(errBroken) }

func TestAPanicInACallLeavesNoMemberOfItsProcessWaiting(t *testing.T) {
	t.Parallel()
	for first := range 2 { // the member that stalls first: the leader, or the other
		synctest.Test(t, func(t *testing.T) {
			err := overOwners(t.Context(), ccl.LatestVersion, testutil.MemoryTransports(2), []int{0, 0, 1}, func(ctx context.Context, c comm) error {
				if c.Rank() != first {
					time.Sleep(time.Duration(1+c.Rank()*c.Rank()*10) * time.Second)
				}
				return collective.Barrier(ctx, c)
			}, collective.WithStallWarning(30*time.Second, slog.New(panickingLog{})))
			if err == nil || !strings.Contains(err.Error(), "panic") {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAMemberCanGiveUpWhileItsLeaderMakesItsOutput(t *testing.T) {
	t.Parallel()
	for range 50 { // the race detector judges
		kit.OK(t, overOwners(t.Context(), ccl.LatestVersion, testutil.MemoryTransports(2), []int{0, 0, 1}, func(ctx context.Context, c comm) error {
			own, cancel := context.WithCancel(ctx)
			defer cancel()
			if c.Rank() == 1 {
				go func() { runtime.Gosched(); cancel() }()
			}
			part, err := collective.ReduceScatter(own, c, nil, []int32{1, 1, 1}, collective.Sum)
			if err == nil {
				kit.Equal(t, part, []int32{3})
			}
			return worksAgain(ctx, t, c)
		}))
	}
}
