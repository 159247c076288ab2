package parallel_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// A wrapped device is in no union, so the faults in this file come from a registered op.

// sharedLength is that of a float32 value which a union computes once.
const sharedLength = 32 << 10

// visitor is what the op Visit calls on each replica, before it copies its operand.
var visitor atomic.Pointer[func(ctx context.Context, replica int) error]

var registerVisit = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: "Visit", Operands: 1, JointlyPure: true, // or the union would decline its graph
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(ctx context.Context, site customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			return (*visitor.Load())(ctx, site.Replica)
		},
	})
})

func onVisit(t *testing.T, visit func(ctx context.Context, replica int) error) {
	kit.OK(t, registerVisit())
	visitor.Store(&visit)
}

func visited(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "Visit", nil, x) }

func sharedOnes(s *ops.Scope) ops.Handle { return ops.Fill(s, tensor.Float32, 1, sharedLength) }

func summed(s *ops.Scope, x ops.Handle) ops.Handle {
	return parallel.AllReduce(s, parallel.Vary(s, x), collective.Sum)
}

func inOneCall(f func(*ops.Scope, ops.Handle) ops.Handle) func(*ops.Scope, ops.Handle) ops.Handle {
	body := func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{f(s, in[0])} }
	return func(s *ops.Scope, x ops.Handle) ops.Handle { return function.New("call", body).Call(s, x)[0] }
}

func unionOf(t *testing.T, replicas int, options ...collective.Option) *parallel.Device {
	var devices []customdevice.Device
	for i := range replicas {
		devices = append(devices, kit.CPU(t, i))
	}
	quietly := collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler))
	d := kit.Must(parallel.New(devices, parallel.WithCollectives(append(options, quietly)...)))
	t.Cleanup(func() { kit.OK(t, d.Close()) })
	return d
}

func stillShares(t *testing.T, d customdevice.Device) {
	t.Helper()
	kit.Run(t, d, func(s *ops.Scope) {
		kit.Is(t, ops.Min(s, inOneCall(summed)(s, summed(s, sharedOnes(s)))), float32(customdevice.Replicas(d)*customdevice.Replicas(d)))
	})
}

// unitedWork is the kinds of call for which a union meets, and whether each has a collective.
var unitedWork = []struct {
	name       string
	do         func(*ops.Scope, ops.Handle) ops.Handle
	collective bool
}{
	{"an op", ops.Neg, false},
	{"an upload", func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Const(s, make([]float32, sharedLength)) }, false},
	{"a call", inOneCall(ops.Neg), false},
	{"an all-reduce", summed, true},
	{"a call with an all-reduce", inOneCall(summed), true},
}

func TestAReplicaThatFailsBeforeAMeetingEndsItAtOnce(t *testing.T) {
	for _, work := range unitedWork {
		for failing := range kit.Size(3, 1) {
			promptly(t, func(t *testing.T) {
				d := unionOf(t, 3)
				onVisit(t, func(_ context.Context, replica int) error {
					if replica != failing {
						return nil
					}
					synctest.Wait() // until the others are at the meeting
					return errInjected
				})
				err := kit.Try(t, d, func(s *ops.Scope) { work.do(s, visited(s, sharedOnes(s))) })
				kit.Error(t, err, errInjected, "Visit")
				stillShares(t, d)
			})
		}
	}
}

func TestAMeetingEndsWithTheContextOfItsStep(t *testing.T) {
	for _, work := range unitedWork {
		promptly(t, func(t *testing.T) {
			d := unionOf(t, 3)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			onVisit(t, func(_ context.Context, replica int) error {
				if replica == 1 {
					synctest.Wait()
					cancel()
				}
				return nil
			})
			kit.Error(t, ops.Run(ctx, d, func(s *ops.Scope) error { return work.do(s, visited(s, sharedOnes(s))).Err() }), context.Canceled)
			stillShares(t, d)
		})
	}
}

func TestOnlyAMeetingWithACollectiveHasTheGroupsTimeout(t *testing.T) {
	const delay = 3*timeout + time.Second
	for _, work := range unitedWork {
		synctest.Test(t, func(t *testing.T) {
			d, start := unionOf(t, 3, collective.WithTimeout(timeout)), time.Now()
			onVisit(t, func(ctx context.Context, replica int) error {
				if replica == 2 {
					select {
					case <-ctx.Done():
					case <-time.After(delay):
					}
				}
				return ctx.Err()
			})
			err := kit.Try(t, d, func(s *ops.Scope) { work.do(s, visited(s, sharedOnes(s))) })
			if waited := time.Since(start); work.collective {
				kit.Error(t, err, tensor.DeadlineExceeded, "replicas [2]", "1m0s")
				kit.Equal(t, waited, timeout)
			} else if err != nil || waited != delay {
				t.Errorf("%s ended after %v with %v", work.name, waited, err)
			}
			stillShares(t, d)
		})
	}
}

func TestAHookSeesTheAllReducesOfAUnion(t *testing.T) {
	for _, reduce := range []func(*ops.Scope, ops.Handle) ops.Handle{summed, inOneCall(summed)} {
		promptly(t, func(t *testing.T) {
			var calls [3]atomic.Int32
			var refusing atomic.Bool
			d := unionOf(t, len(calls), collective.WithHook(func(rank int, _ string, proceed func() error) error {
				if calls[rank].Add(1); rank == 1 && refusing.Load() {
					return errInjected
				}
				return proceed()
			}))
			kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Min(s, reduce(s, sharedOnes(s))), float32(3)) })
			kit.Equal(t, []int32{calls[0].Load(), calls[1].Load(), calls[2].Load()}, []int32{1, 1, 1})
			refusing.Store(true)
			kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { reduce(s, sharedOnes(s)) }), errInjected)
			refusing.Store(false)
			stillShares(t, d)
		})
	}
}

func TestAUnionReducesEveryTypeAsTheGroupDoes(t *testing.T) {
	const replicas = 5
	var wrapped []customdevice.Device
	for i := range replicas {
		wrapped = append(wrapped, kit.Failing(kit.CPU(t, i), "none", nil))
	}
	union, group := unionOf(t, replicas), kit.Over(t, wrapped...)
	for _, dtype := range kit.Size([]tensor.DType{tensor.Float32, tensor.Float64, tensor.Float16, tensor.BFloat16, tensor.Int32, tensor.Uint8}, []tensor.DType{tensor.Float32}) {
		for _, reduction := range []collective.Reduction{collective.Sum, collective.Product, collective.Min, collective.Max, collective.Mean} {
			if reduction == collective.Mean && !dtype.IsFloat() {
				continue
			}
			reduce := func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.AllReduce(s, x, reduction) }
			on := func(d customdevice.Device, reduce func(*ops.Scope, ops.Handle) ops.Handle) *tensor.Tensor {
				return kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
					own := ops.RandomUniform(s, parallel.Vary(s, ops.Fill(s, tensor.Float32, 0, 2*sharedLength+3)))
					return reduce(s, ops.Cast(s, ops.Scale(s, own, 5), dtype))
				}, ops.WithSeed(1, 0)))
			}
			if want := on(group, reduce); !on(union, reduce).Equal(want) || !on(union, inOneCall(reduce)).Equal(want) {
				t.Errorf("the %v of %v differs", reduction, dtype)
			}
		}
	}
}

func visitedInACall(s *ops.Scope) ops.Handle {
	return inOneCall(func(s *ops.Scope, x ops.Handle) ops.Handle { return summed(s, visited(s, x)) })(s, sharedOnes(s))
}

func TestEachReplicaRunsARegisteredOpOfACallBesideTheOthers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	promptly(t, func(t *testing.T) {
		var seen [5]bool
		meet := meeting(len(seen))(nil)
		onVisit(t, func(ctx context.Context, replica int) error { seen[replica] = true; return meet(ctx) })
		kit.Run(t, unionOf(t, len(seen)), func(s *ops.Scope) { kit.Is(t, ops.Min(s, visitedInACall(s)), float32(5)) })
		kit.Equal(t, slices.Contains(seen[:], false), false)
	})
}

func TestARegisteredOpThatFailsInACallIsBlamedAndFreesTheOthers(t *testing.T) {
	for words, fail := range map[string]func() error{
		errInjected.Error(): func() error { return errInjected },
		"out of paper":      func() error { panic("out of paper") },
		"Goexit":            func() error { runtime.Goexit(); return nil },
	} {
		promptly(t, func(t *testing.T) {
			d := unionOf(t, 3)
			onVisit(t, func(ctx context.Context, replica int) error {
				if replica == 2 {
					return fail()
				}
				return kit.Block(ctx)
			})
			err := kit.Try(t, d, func(s *ops.Scope) { visitedInACall(s) })
			kit.Error(t, err, tensor.CodeOf(err), words, "Visit on CPU:2", "union_test.go")
			kit.Equal(t, errors.Is(err, context.Canceled), false)
			stillShares(t, d)
		})
	}
}

var registerTwice = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: "Twice", Operands: 1,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Decompose: func(b *customdevice.Builder, _ customdevice.Op, in []customdevice.Buffer) []customdevice.Buffer {
			return []customdevice.Buffer{b.Apply("Add", nil, in[0], in[0])}
		},
	})
})

func TestACallThatAUnionDeclinesIsRunByEachReplica(t *testing.T) {
	kit.OK(t, registerTwice())
	twice := inOneCall(func(s *ops.Scope, x ops.Handle) ops.Handle { return summed(s, ops.Apply(s, "Twice", nil, x)) })
	kit.Run(t, unionOf(t, 3), func(s *ops.Scope) { kit.Is(t, ops.Min(s, twice(s, sharedOnes(s))), float32(6)) })
}

func TestALostMessageLeavesEachProcessItsOldLargeValueOrItsNewOne(t *testing.T) {
	// run has two processes of two replicas raise a variable twice, the second time with the fault.
	run := func(f fault) (transports []*faultyTransport, errs [2]error) {
		synctest.Test(t, func(t *testing.T) {
			var processes sync.WaitGroup
			group := parallel.WithCollectives(collective.WithTimeout(timeout), collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler)))
			for rank, transport := range testutil.MemoryTransports(len(errs)) {
				own, devices := &faultyTransport{Transport: transport, fault: f, sent: map[int]int{}}, []customdevice.Device{kit.CPU(t, 0), kit.CPU(t, 1)}
				transports = append(transports, own)
				processes.Go(func() {
					d := kit.Must(parallel.Join(t.Context(), own, devices, group))
					defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
					v := kit.Must(variable.New(t.Context(), d, "v", make([]float32, sharedLength)))
					defer v.Destroy(t.Context())
					raise := function.New("raise", func(s *ops.Scope, _ []ops.Handle) []ops.Handle {
						v.AssignAdd(s, summed(s, sharedOnes(s)))
						return nil
					})
					kit.Equal(t, try(d, func(s *ops.Scope) { raise.Call(s) }), nil)
					own.armed.Store(true)
					errs[rank] = try(d, func(s *ops.Scope) { raise.Call(s) })
					own.armed.Store(false)
					time.Sleep(3 * timeout) // until the other has ended that step too
					want := float32(8)
					if errs[rank] != nil {
						want = 4
					}
					_ = try(d, func(s *ops.Scope) { is(t, v.Read(s), slices.Repeat([]float32{want}, sharedLength)) }) // its vote fails if they have parted
				})
			}
			processes.Wait()
		})
		return transports, errs
	}
	transports, _ := run(fault{})
	sent, parted := transports[0].sent[1], false
	for nth := kit.Size(1, sent-3); nth <= sent; nth++ {
		_, errs := run(fault{from: 0, to: 1, nth: nth})
		parted = parted || errs[0] == nil && errs[1] != nil
	}
	if !parted {
		t.Errorf("none of %d lost messages was a ballot", sent)
	}
}
