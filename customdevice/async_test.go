package customdevice_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func names(log *logging.Device) (calls []string) {
	for _, e := range log.Record() {
		calls = append(calls, e.Name)
	}
	return calls
}

func TestAsyncReturnsEarlyKeepsOrderAndBlocksAtItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, log := make(chan struct{}), logging.New(kit.CPU(t, 0))
		d := kit.Async(t, kit.Before(log, "Fill", func(context.Context) error { <-gate; return nil }), customdevice.WithInFlightLimit(3))
		var issued atomic.Int32
		go kit.Run(t, d, func(s *ops.Scope) {
			x := ops.Fill(s, tensor.Float64, 4)
			for _, op := range []func(*ops.Scope, ops.Handle) ops.Handle{ops.Sqrt, ops.Neg, ops.Abs, ops.ReLU} {
				issued.Add(1)
				previous := x
				x = op(s, x)
				previous.Release() // while the op that needs it is still queued
			}
			kit.Is(t, x, 2.0)
		})
		synctest.Wait()
		kit.Equal(t, issued.Load(), 3)
		kit.Equal(t, names(log), nil)
		close(gate)
		synctest.Wait()
		kit.Equal(t, names(log), []string{"Fill", "Sqrt", "Neg", "Abs", "Relu", "Download"})
	})
}

func TestAsyncDropsTheRestOfAFailedStep(t *testing.T) {
	cause, gate, log := errors.New("broken"), make(chan struct{}), logging.New(kit.CPU(t, 0))
	d := kit.Async(t, kit.Before(log, "Neg", func(context.Context) error { <-gate; return cause }))
	err := kit.Try(t, d, func(s *ops.Scope) {
		x := ops.Const(s, 1.0)
		ops.Neg(s, x)
		unrelated := ops.Exp(s, x)
		close(gate)
		_, err := unrelated.Read(t.Context())
		kit.Error(t, err, cause, "Neg")
	})
	kit.Error(t, err, cause)
	kit.Error(t, err, tensor.Unknown)
	kit.Equal(t, names(log), []string{"Upload"})
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Exp(s, ops.Const(s, 0.0)), 1.0) })
}

func TestAsyncSurvivesADeviceThatEndsItsGoroutine(t *testing.T) {
	d := kit.Async(t, kit.Before(kit.CPU(t, 0), "Neg", func(context.Context) error { runtime.Goexit(); return nil }))
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) }), tensor.Internal, "Goexit")
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Const(s, 1), 1) })
}

func TestAsyncRefusesBadArguments(t *testing.T) {
	_, err := customdevice.NewAsync(kit.CPU(t, 0), customdevice.WithInFlightLimit(0))
	kit.Error(t, err, tensor.InvalidArgument, "in-flight")
	_, err = kit.Async(t, kit.CPU(t, 0)).Upload(t.Context(), customdevice.Site{}, tensor.Scalar(1.0))
	kit.Error(t, err, tensor.InvalidArgument, "NewStep")
}
