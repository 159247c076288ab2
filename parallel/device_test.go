package parallel_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

var errInjected = errors.New("injected")

func negatedSum(s *ops.Scope) { parallel.Sum(s, ops.Neg(s, parallel.DeviceIndex(s))) }

func stillWorks(t *testing.T, d customdevice.Device) {
	t.Helper()
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, parallel.Sum(s, parallel.Shard(s, []int{1, 2, 3})), 6) })
}

// promptly runs a test on a fake clock, and fails it if anything waits for a timeout.
func promptly(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		test(t)
		kit.Equal(t, time.Since(start), 0)
	})
}

// meeting returns a hook that returns the given error once n callers are in it.
func meeting(n int) func(error) func(context.Context) error {
	var inside sync.WaitGroup
	inside.Add(n)
	return func(err error) func(context.Context) error {
		return func(context.Context) error { inside.Done(); inside.Wait(); return err }
	}
}

func TestComponentsReallyOverlap(t *testing.T) {
	promptly(t, func(t *testing.T) {
		meet := meeting(2)
		kit.Run(t, kit.Over(t, kit.Before(kit.CPU(t, 0), "Neg", meet(nil)), kit.Before(kit.CPU(t, 1), "Neg", meet(nil))), negatedSum)
	})
}

func TestConcurrentStepsEachGetTheirOwnSums(t *testing.T) {
	d := kit.Parallel(t, 2)
	var users sync.WaitGroup
	for user := range 8 {
		users.Go(func() {
			for i := range 100 {
				kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, parallel.Sum(s, parallel.Pack(s, 1000*user, i)), 1000*user+i) })
			}
		})
	}
	users.Wait()
}

func TestAFailureReleasesBlockedSiblingsAndIsTheRootCause(t *testing.T) {
	for name, hook := range map[string]func(context.Context) error{
		"error": func(context.Context) error { return errInjected },
		"panic": func(context.Context) error { panic(errInjected) },
	} {
		t.Run(name, func(t *testing.T) {
			promptly(t, func(t *testing.T) {
				// Replica 0 blocks in a kernel, 1 in the collective, and 2 fails beneath a queue of its own.
				d := kit.Over(t, kit.Before(kit.CPU(t, 0), "Neg", kit.Block), kit.Over(t, kit.CPU(t, 1), kit.Async(t, kit.Before(kit.CPU(t, 2), "Neg", hook))))
				for _, sums := range []int{1, 1000} {
					err := kit.Try(t, d, func(s *ops.Scope) {
						for range sums {
							negatedSum(s)
						}
					})
					kit.Error(t, err, errInjected, "Neg on CPU:2 (replica 2 of 3)")
					stillWorks(t, d)
				}
			})
		})
	}
}

func TestTheLowestComponentsFailureIsReported(t *testing.T) {
	promptly(t, func(t *testing.T) {
		meet := meeting(2)
		later := func(ctx context.Context) error { err := meet(errInjected)(ctx); <-ctx.Done(); return err }
		d := kit.Over(t, kit.CPU(t, 0), kit.Before(kit.CPU(t, 1), "Neg", later), kit.Before(kit.CPU(t, 2), "Neg", meet(errors.New("sooner"))))
		kit.Error(t, kit.Try(t, d, negatedSum), errInjected, "CPU:1")
	})
}

func TestComponentsThatDisagreeOnResultsAreInternal(t *testing.T) {
	for _, change := range []func(*customdevice.Op){
		func(op *customdevice.Op) { op.Results = append(op.Results[:1:1], op.Results...) },
		func(op *customdevice.Op) { op.Results = []customdevice.Type{customdevice.NewType(tensor.Float64, nil)} },
	} {
		odd := customdevice.Intercept(kit.CPU(t, 1), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			if call.Name() == "Fill" {
				change(&call.Op)
			}
			return next(ctx, call)
		})
		kit.Error(t, kit.Try(t, kit.Over(t, kit.CPU(t, 0), odd), func(s *ops.Scope) { ops.Fill(s, tensor.Int8, 1) }), tensor.Internal, "CPU:1", "due")
	}
}

func TestAComponentThatSkipsACollectiveIsFoundAtOnce(t *testing.T) {
	promptly(t, func(t *testing.T) {
		skipping := customdevice.Intercept(kit.CPU(t, 1), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			if call.Op.Attrs.Text("reduction") == "max" {
				call.Op = customdevice.Op{Name: customdevice.OpAlias, Results: call.Op.Results}
			}
			return next(ctx, call)
		})
		d := kit.Over(t, kit.CPU(t, 0), skipping)
		largest := func(s *ops.Scope) { parallel.AllReduce(s, parallel.DeviceIndex(s), collective.Max) }
		kit.Error(t, kit.Try(t, d, largest), tensor.Aborted, "member 1 finished")
		kit.Refused(t, d, func(s *ops.Scope) { largest(s); negatedSum(s) }, "member 0 asked for all-reduce (max)")
		stillWorks(t, d)
	})
}

func TestABlockedOrFailedStepLeavesOthersAlone(t *testing.T) {
	promptly(t, func(t *testing.T) {
		gate := make(chan struct{})
		d := kit.Over(t, kit.CPU(t, 0), kit.Before(kit.CPU(t, 1), "Neg", func(context.Context) error { <-gate; return errInjected }))
		go func() { kit.Error(t, kit.Try(t, d, negatedSum), errInjected) }()
		synctest.Wait()
		kit.Run(t, d, func(s *ops.Scope) {
			x := parallel.Pack(s, 1, 2)
			kit.Is(t, parallel.Sum(s, x), 3)
			close(gate)
			synctest.Wait()
			kit.Is(t, parallel.Sum(s, x), 3)
		})
	})
}

func TestCloseEndsEveryGoroutineWithWorkQueuedAndClosesTheComponents(t *testing.T) {
	for _, sums := range []int{1, 1000} {
		promptly(t, func(t *testing.T) {
			inner := kit.CPU(t, 0)
			d := kit.Over(t, inner, kit.Before(kit.CPU(t, 1), "Neg", kit.Block))
			go func() {
				kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
					for range sums {
						negatedSum(s)
					}
				}), tensor.FailedPrecondition, "closed")
			}()
			synctest.Wait()
			kit.OK(t, d.Close())
			synctest.Wait()
			kit.Error(t, kit.Try(t, inner, negatedSum), tensor.FailedPrecondition, "closed")
		})
	}
}

// stuck is a device whose work only Close can end.
type stuck struct {
	customdevice.Device
	closed chan struct{}
}

func (d stuck) Wait(context.Context, customdevice.Site) error {
	<-d.closed
	return errInjected
}

func (d stuck) Close() error {
	close(d.closed)
	return d.Device.Close()
}

func TestCloseReachesADeviceThatAStepWaitsFor(t *testing.T) {
	for _, queued := range []func(customdevice.Device) customdevice.Device{
		func(d customdevice.Device) customdevice.Device { return kit.Must(customdevice.NewAsync(d)) },
		func(d customdevice.Device) customdevice.Device {
			return kit.Must(parallel.New([]customdevice.Device{d}))
		},
	} {
		promptly(t, func(t *testing.T) {
			d, ended := queued(stuck{cpu.New(0), make(chan struct{})}), make(chan error)
			go func() { ended <- kit.Try(t, d, func(s *ops.Scope) { kit.Scalar(s, 1) }) }()
			synctest.Wait()
			kit.OK(t, d.Close())
			kit.Error(t, <-ended, tensor.FailedPrecondition, ":0 is closed")
		})
	}
}

func TestFannedOutOpAllocatesAtMostTwice(t *testing.T) {
	const chain = 1000
	d := kit.Over(t, cpu.Devices(2)...)
	perStep := testing.AllocsPerRun(5, func() { // counts the components' too
		kit.Run(t, d, func(s *ops.Scope) {
			one := parallel.Pack[float32](s, 1, 1)
			x := ops.Neg(s, one)
			for range chain {
				previous := x
				x = ops.Add(s, x, one)
				previous.Release()
			}
		})
	})
	if perOp := perStep / chain; perOp > 2 {
		t.Errorf("an op made %.2f allocations, want at most 2", perOp)
	}
}

func BenchmarkDispatch(b *testing.B) {
	kit.Run(b, kit.Over(b, cpu.Devices(2)...), func(s *ops.Scope) {
		one := parallel.Pack[float32](s, 1, 1)
		x := ops.Neg(s, one)
		for b.Loop() {
			previous := x
			x = ops.Add(s, x, one)
			previous.Release()
		}
	})
}
