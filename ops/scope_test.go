package ops_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func forEachDevice(t *testing.T, test func(*testing.T, customdevice.Device)) {
	t.Run("plain", func(t *testing.T) { test(t, kit.CPU(t, 0)) })
	t.Run("async", func(t *testing.T) { test(t, kit.Async(t, kit.CPU(t, 0))) })
	t.Run("parallel", func(t *testing.T) { test(t, kit.Parallel(t, 2)) })
}

func nextLine() string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprint("ops/scope_test.go:", line+1)
}

func TestAMatrixProductIsRightOnEveryKindOfDevice(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		kit.Run(t, d, func(s *ops.Scope) {
			m := ops.Const(s, kit.M)
			kit.Is(t, ops.MatMul(s, m, m), kit.MM)
		})
	})
}

func TestErrorsNameTheOpTheDeviceAndTheCallersLine(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		var line string
		err := kit.Try(t, d, func(s *ops.Scope) {
			line = nextLine()
			ops.MatMul(s, ops.Const(s, kit.M), ops.Fill(s, tensor.Float32, 0, 3, 2))
		})
		kit.Error(t, err, tensor.InvalidArgument, "MatMul", "[2,2]", "[3,2]", d.Name().Short(), line)
		kit.Refused(t, d, func(s *ops.Scope) { ops.MatMul(s, ops.Const(s, kit.M), ops.Fill(s, tensor.Float64, 0, 2, 2)) }, "float32", "float64")

		// This one is found only when the kernel runs.
		err = kit.Try(t, d, func(s *ops.Scope) {
			line = nextLine()
			ops.Div(s, ops.Const(s, 1), ops.Const(s, 0))
		})
		kit.Error(t, err, tensor.InvalidArgument, "Div on CPU:", "division by zero", line)
	})
}

func TestAFailedHandleIsSafeAndCarriesItsCause(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		var cause error
		err := kit.Try(t, d, func(s *ops.Scope) {
			failed := ops.Reshape(s, ops.Const(s, kit.M), 5)
			cause = failed.Err()
			later := ops.Exp(s, failed)
			_, readErr := later.Read(t.Context())
			_, shapeErr := later.Shape()
			kit.Error(t, readErr, cause)
			kit.Error(t, shapeErr, cause)
			kit.Equal(t, []int{later.Dim(0), later.Len(), int(later.DType())}, []int{-1, 0, 0})
			kit.Equal(t, later.String(), "<"+cause.Error()+">")
		})
		kit.Error(t, err, cause, "Reshape")
	})
}

func TestAHandleDescribesItself(t *testing.T) {
	d := kit.CPU(t, 0)
	kit.Run(t, d, func(s *ops.Scope) {
		m := ops.Const(s, kit.M)
		kit.Equal(t, kit.Must(m.Shape()), tensor.Shape{2, 2})
		kit.Equal(t, []any{m.DType(), m.Len(), m.Dim(-1), m.Device() == d}, []any{tensor.Float32, 4, 2, true})
		kit.Equal(t, m.String(), "[[1, 2], [3, 4]] shape=[2,2] type=float32 device=/job:localhost/replica:0/task:0/device:CPU:0")
		if long := ops.Iota(s, 1000).String(); !strings.Contains(long, "23, ...] shape=[1000]") {
			t.Errorf("a long value prints as %s", long)
		}
	})
}

type uncomparable struct {
	customdevice.Device
	_ []int
}

func TestMisuseIsAnOrdinaryError(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		kit.Refused(t, d, func(s *ops.Scope) { ops.Neg(s, ops.Handle{}) }, "zero")
		kit.Refused(t, d, func(s *ops.Scope) { ops.Const(s, [][]int{{1}, {2, 3}}) }, "ragged")
		kit.Refused(t, d, func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, -1) }, "negative")
		kit.Refused(t, d, func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, math.MaxInt/2, 4) }, "overflows")
		kit.Refused(t, d, func(s *ops.Scope) { ops.Apply(s, "Add", nil, ops.Const(s, 1)) }, "2 operands")
		kit.Refused(t, d, func(s *ops.Scope) { ops.Apply(s, "Iota", customdevice.Attrs{"length": 1.0}) }, "attributes")
		kit.Refused(t, d, func(s *ops.Scope) { ops.ApplyN(s, 2, "Neg", nil, ops.Const(s, 1)) }, "1 results")
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Apply(s, "Nothing", nil) }), tensor.NotFound)

		var stale ops.Handle
		var over *ops.Scope
		kit.Run(t, d, func(s *ops.Scope) { over, stale = s, ops.Const(s, 1) })
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Neg(s, stale) }), tensor.FailedPrecondition, "released", "Keep")
		kit.Error(t, ops.Const(over, 1).Err(), tensor.FailedPrecondition, "Run has returned")
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
			x := ops.Const(s, 1)
			x.Release()
			x.Release()
			ops.Neg(s, x)
		}), tensor.FailedPrecondition, "released")
		kit.Run(t, d, func(s *ops.Scope) {
			outer := ops.Const(s, 1)
			kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Neg(s, outer) }), tensor.FailedPrecondition, "still running")
		})

		kit.OK(t, d.Close())
		kit.OK(t, d.Close())
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Const(s, 1) }), tensor.FailedPrecondition, "closed")
	})
	for _, s := range []*ops.Scope{nil, {}} {
		kit.Error(t, ops.RandomNormal(s, ops.Scale(s, ops.Const(s, 1), 2)).Err(), tensor.InvalidArgument, "scope")
	}
	kit.Refused(t, (*cpu.Device)(nil), func(*ops.Scope) {}, "nil")
	kit.Refused(t, uncomparable{}, func(*ops.Scope) {}, "pointer")
}

func TestAKeptHandleOutlivesASuccessfulStepOnly(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		var kept, lost ops.Handle
		kit.Run(t, d, func(s *ops.Scope) { kept = s.Keep(ops.Const(s, kit.M)) })
		var users sync.WaitGroup
		for range 4 {
			users.Go(func() { kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.MatMul(s, kept, kept), kit.MM) }) })
		}
		users.Wait()
		kit.Is(t, kept, kit.M)
		kept.Release()
		kit.Error(t, kept.Err(), tensor.FailedPrecondition)

		cause := errors.New("changed my mind")
		kit.Error(t, ops.Run(t.Context(), d, func(s *ops.Scope) error { lost = s.Keep(ops.Const(s, 1)); return cause }), cause)
		kit.Error(t, lost.Err(), cause)
	})
}

func TestAPanicInTheBodyStillReleasesTheStep(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		defer func() { kit.Equal(t, recover(), any("mine")) }()
		kit.Run(t, d, func(s *ops.Scope) { s.Keep(ops.Const(s, 1)); panic("mine") })
	})
}

func TestOneScopeServesSeveralGoroutines(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		kit.Run(t, d, func(s *ops.Scope) {
			one := ops.Const(s, 1)
			var users sync.WaitGroup
			for i := range 8 {
				users.Go(func() { kit.Is(t, ops.Add(s, one, ops.Const(s, i)), i+1) })
			}
			users.Wait()
		})
	})
}

func TestOpsRunOnTheScopesDeviceOrWhereTheirOperandsAre(t *testing.T) {
	first, second := kit.CPU(t, 0), kit.CPU(t, 1)
	kit.Run(t, nil, func(s *ops.Scope) {
		y := ops.Scale(s, ops.Const(s.On(second), 2.0), 3)
		kit.Equal(t, y.Device().Name(), second.Name())
		kit.Is(t, y, 6.0)
	})
	kit.Refused(t, nil, func(s *ops.Scope) { ops.Add(s, ops.Const(s.On(first), 1), ops.Const(s.On(second), 1)) }, "CPU:0", "CPU:1")
	kit.Refused(t, nil, func(s *ops.Scope) { ops.Const(s, 1) }, "Scope.On")
}

func TestAnOperandOnAnotherDeviceIsCopiedUnlessRefused(t *testing.T) {
	here, there := kit.CPU(t, 0), kit.Async(t, kit.CPU(t, 1))
	body := func(s *ops.Scope) {
		m := ops.Const(s.On(there), kit.M)
		if product := ops.MatMul(s, m, m); product.Err() == nil {
			kit.Is(t, product, kit.MM)
			kit.Equal(t, []string{product.Device().Name().Short(), m.Device().Name().Short()}, []string{"CPU:0", "CPU:1"})
		}
	}
	kit.Run(t, here, body)
	kit.Error(t, kit.Try(t, here, body, ops.WithoutCopies()), tensor.InvalidArgument, "CPU:1", "ops.Copy")
	kit.Run(t, here, func(s *ops.Scope) { kit.Is(t, ops.Copy(s, ops.Const(s.On(there), 1)), 1) }, ops.WithoutCopies())
}

func TestTheContextEndsABlockedOpAtAnyDepth(t *testing.T) {
	for _, read := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			blocked := kit.Async(t, kit.Before(kit.CPU(t, 0), "Neg", kit.Block))
			d := logging.New(kit.Over(t, kit.Over(t, kit.CPU(t, 1), blocked), kit.CPU(t, 2)))
			deadline, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			cancelled, cancel := context.WithCancel(t.Context())
			time.AfterFunc(2*time.Minute, cancel)
			for _, ctx := range []context.Context{deadline, cancelled} {
				runCtx := map[bool]context.Context{false: ctx, true: t.Context()}[read]
				err := ops.Run(runCtx, d, func(s *ops.Scope) error {
					x := ops.Neg(s, ops.Const(s, 1))
					if read {
						_, err := x.Read(ctx)
						return err
					}
					for range 2000 { // more than the queues hold
						x = ops.Neg(s, x)
					}
					return nil
				})
				kit.Error(t, err, ctx.Err())
				kit.Error(t, err, tensor.CodeOf(ctx.Err()))
			}
		})
	}
}

func TestGoSlicesNeverAliasDeviceValues(t *testing.T) {
	forEachDevice(t, func(t *testing.T, d customdevice.Device) {
		kit.Run(t, d, func(s *ops.Scope) {
			values, shape := []float32{1, 2}, []int{2, 1}
			x := ops.Reshape(s, ops.Const(s, values), shape...)
			values[0], shape[0] = 9, 9
			kit.Must(tensor.View[float32](kit.Must(x.Read(t.Context()))))[1] = 9
			kit.Must(x.Shape())[0] = 9
			kit.Is(t, x, [][]float32{{1}, {2}})
		})
	})
}

func TestPartsDrawWhatTheWholeBatchWouldAndEachRoundAnew(t *testing.T) {
	draws := func(bounds ...int) (values []float32) {
		kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
			for bound := range slices.Chunk(bounds, 2) {
				drawn := ops.RandomUniform(s.Part(bound[0], bound[1]), parallel.Shard(s, make([][3]float32, bound[1]-bound[0])))
				values = append(values, kit.Must(tensor.View[float32](kit.Must(parallel.AllGather(s, drawn).Read(t.Context()))))...)
			}
		}, ops.WithSeed(1, 2))
		return values
	}
	twice := draws(0, 5, 0, 5)
	kit.Equal(t, draws(0, 1, 1, 5, 0, 3, 3, 5), twice)
	kit.Equal(t, len(slices.Compact(slices.Sorted(slices.Values(twice)))), 30)
}

func TestADeviceThatChangesAnOpSpoilsNoOtherStep(t *testing.T) {
	vandal := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Op.Name == "Neg" {
			call.Op.Results[0].DType = tensor.Int64
		}
		return next(ctx, call)
	})
	zeros := make([]int16, 37) // a type that no other test negates
	for range 2 {              // before and after the inference is known
		_ = kit.Try(t, vandal, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, zeros)) })
		kit.Run(t, kit.CPU(t, 1), func(s *ops.Scope) { kit.Is(t, ops.Neg(s, ops.Const(s, zeros)), zeros) })
	}
}

type (
	// hollow has the methods of a device of its own, and hides a nil one of ours behind them.
	hollow struct {
		customdevice.Device
		unset
	}
	unset struct{ *cpu.Device }
)

func TestAWrapperMayEmbedANilDevice(t *testing.T) {
	kit.Run(t, &hollow{Device: kit.CPU(t, 0)}, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, ops.Const(s, 1.0)), -1.0) })
}
