package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// The rules of TestDevice on failure, cancellation, concurrency and Close.

// expectRamp runs a step, and checks its result.
func expectRamp(ctx context.Context, d customdevice.Device, step float32, body func(*ops.Scope) ops.Handle) error {
	got, err := ops.Eval(ctx, d, body)
	if err != nil {
		return err
	}
	progressed(ctx)
	if diff := difference(got, ramp(step), 0); diff != "" {
		return errors.New(diff)
	}
	return nil
}

func checkStillWorks(ctx context.Context, d customdevice.Device) error {
	if err := expectRamp(ctx, d, -1, func(s *ops.Scope) ops.Handle { return ops.Neg(s, ops.Const(s, ramp(1))) }); err != nil {
		return fmt.Errorf("in the next step: %w", err)
	}
	return nil
}

func checkBadData(ctx context.Context, d customdevice.Device) error {
	gather := func(index int32) func(*ops.Scope) ops.Handle {
		return func(s *ops.Scope) ops.Handle { return ops.Gather(s, ops.Const(s, ramp(1)), 0, ops.Const(s, index)) }
	}
	for _, bad := range []struct {
		what string
		op   func(*ops.Scope) ops.Handle
	}{
		{"an integer division by zero", func(s *ops.Scope) ops.Handle {
			return ops.Div(s, ops.Const(s, []int32{1, 1}), ops.Const(s, []int32{1, 0}))
		}},
		{"an index past the end", gather(1000)},
		{"a false assertion", func(s *ops.Scope) ops.Handle {
			ops.Assert(s, ops.Const(s, []bool{true, false}), "false")
			return ops.Const(s, ramp(1))
		}},
		{"a negative index", gather(-1)},
		{"a label out of range", func(s *ops.Scope) ops.Handle {
			return ops.CrossEntropy(s, ops.Const(s, ramp(1)), ops.Const(s, int32(1000)))
		}},
	} {
		err := ops.Run(ctx, d, func(s *ops.Scope) error { ops.Neg(s, bad.op(s)); return nil })
		switch {
		case err == nil:
			return fmt.Errorf("%s gave no error", bad.what)
		case !errors.Is(err, tensor.InvalidArgument) && !refusesType(err):
			return fmt.Errorf("%s gave %v, and not InvalidArgument: %w", bad.what, tensor.CodeOf(err).Error(), err)
		}
		if err := checkStillWorks(ctx, d); err != nil {
			return err
		}
	}
	return nil
}

func checkTransfers(ctx context.Context, d customdevice.Device) error {
	other := cpu.New(0)
	err := expectRamp(ctx, d, 1, func(s *ops.Scope) ops.Handle {
		there := ops.Copy(s, ops.Const(s.On(other), ramp(-1)))
		return ops.Copy(s.On(other), ops.Neg(s, there))
	})
	if widths := driver.Widths(d); err == nil && widths != nil {
		err = expectRamp(ctx, d, float32(len(widths)), func(s *ops.Scope) ops.Handle {
			var parts []ops.Handle
			for i := range widths {
				parts = append(parts, ops.Const(s.On(other), ramp(float32(i+1))))
			}
			return parallel.UnpackReplicas(s, parallel.Pack(s, parts...))[customdevice.Replicas(d)-1]
		})
	}
	if err != nil {
		return err
	}
	return beside(d, []customdevice.Device{other}, func(pd *parallel.Device) error {
		return expectRamp(ctx, pd, 2, func(s *ops.Scope) ops.Handle {
			packed := parallel.Pack(s, ops.Const(s.On(d), ramp(-2)), ops.Const(s.On(d), ramp(3)))
			part := parallel.Unpack(s, ops.Neg(s, packed))[0]
			return parallel.UnpackReplicas(s, ops.Copy(s.On(d), part))[0]
		})
	})
}

// checkMixedCollectives has the device meet replicas whose collectives run on the host.
func checkMixedCollectives(ctx context.Context, d customdevice.Device) error {
	others := []customdevice.Device{cpu.New(0)}
	if customdevice.Replicas(d) == 1 && driver.CollectiveLibrary(d) != "" {
		others = append(others, customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			if call.Op.Name == "AllReduce" {
				return nil, customdevice.ErrDeclined
			}
			return next(ctx, call)
		}))
	}
	for _, other := range others {
		err := beside(d, []customdevice.Device{other}, func(pd *parallel.Device) error {
			return expectRamp(ctx, pd, float32(customdevice.Replicas(pd)), func(s *ops.Scope) ops.Handle {
				return parallel.AllReduce(s, parallel.Vary(s, ops.Const(s, ramp(1))), collective.Sum)
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// checkCancellation has the device wait in a collective for a replica that never comes.
func checkCancellation(ctx context.Context, d customdevice.Device) error {
	const timeToEnter = 20 * time.Millisecond
	stepCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	absent := Inject(cpu.New(0), AtEvery("AllReduce"), func(ctx context.Context, _ customdevice.Call, _ customdevice.Next) ([]customdevice.Buffer, error) {
		time.Sleep(timeToEnter)
		cancel()
		return nil, ctx.Err()
	})
	err := beside(d, []customdevice.Device{absent}, func(pd *parallel.Device) error {
		return ops.Run(stepCtx, pd, func(s *ops.Scope) error {
			parallel.Sum(s, parallel.Shard(s, ramp(1)))
			return nil
		})
	})
	if !errors.Is(err, context.Canceled) {
		return fmt.Errorf("a cancelled step returned %v", err) //nolint:errorlint // it may be nil
	}
	return cmp.Or(ctx.Err(), checkStillWorks(ctx, d))
}

// multiply returns x times a count, from a chain of sums that frees as it goes.
func multiply(s *ops.Scope, x ops.Handle, count int) ops.Handle {
	sum := ops.FillLike(s, x, 0)
	for range count {
		previous := sum
		sum = ops.Add(s, sum, x)
		previous.Release()
	}
	return sum
}

func checkConcurrentUse(ctx context.Context, d customdevice.Device) error {
	var shared ops.Handle
	if err := ops.Run(ctx, d, func(s *ops.Scope) error { shared = s.Keep(ops.Const(s, ramp(1))); return nil }); err != nil {
		return err
	}
	defer shared.Release()
	errs := make([]error, 8)
	var users sync.WaitGroup
	for user := range errs {
		users.Go(func() {
			for round := 0; round < 20 && errs[user] == nil; round++ {
				own := float32(100*user + round)
				errs[user] = expectRamp(ctx, d, own+10, func(s *ops.Scope) ops.Handle {
					return ops.Add(s, ops.Const(s, ramp(own)), multiply(s, shared, 10))
				})
			}
		})
	}
	users.Wait()
	return cmp.Or(errs...)
}

func checkDeviceClose(ctx context.Context, d customdevice.Device) error {
	var closeErr error
	for _, body := range []func(*ops.Scope) ops.Handle{
		func(s *ops.Scope) ops.Handle {
			product := multiply(s, ops.Const(s, ramp(1)), 100)
			closeErr = d.Close()
			return product
		},
		func(s *ops.Scope) ops.Handle { return multiply(s, ops.Const(s, ramp(1)), 100) },
	} {
		got, err := ops.Eval(ctx, d, body)
		switch {
		case errors.Is(err, tensor.Internal) || ctx.Err() != nil:
			return err
		case err == nil && !got.Equal(ramp(100)):
			return fmt.Errorf("the closed device gave a wrong value, and no error: %s", difference(got, ramp(100), 0))
		}
	}
	return closeErr
}
