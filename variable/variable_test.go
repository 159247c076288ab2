package variable_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func holds(t *testing.T, v *variable.Variable, want any) {
	t.Helper()
	kit.Run(t, nil, func(s *ops.Scope) { kit.Is(t, v.Read(s), want) })
}

func set(t *testing.T, value int, variables ...*variable.Variable) {
	t.Helper()
	kit.Run(t, variables[0].Device(), func(s *ops.Scope) {
		for _, v := range variables {
			v.Assign(s, ops.Const(s, value))
		}
	})
}

func TestAVariableCanBeReadAssignedAndDestroyed(t *testing.T) {
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), &kit.CopyOnly{}} {
		v := kit.Variable(t, d, "v", 1)
		holds(t, v, 1)
		kit.Run(t, d, func(s *ops.Scope) {
			v.Assign(s, ops.Const(s, 10))
			v.AssignAdd(s, ops.Const(s, 5))
			v.AssignSub(s, ops.Const(s, 3))
		})
		holds(t, v, 12)
		kit.Refused(t, d, func(s *ops.Scope) { v.Assign(s, ops.Const(s, 1.0)) }, `"v"`, "int64[]", "float64[]")
		kit.Refused(t, d, func(s *ops.Scope) { v.AssignAdd(s, ops.Const(s, []int{1})) }, `"v"`, "int64[1]")
		kit.Refused(t, d, func(s *ops.Scope) { v.AssignSub(s, ops.Handle{}) }, `"v"`, "gradient that does not exist")
		kit.Refused(t, d, func(s *ops.Scope) { (*variable.Variable)(nil).Read(s) }, "variable.New")
		v.Destroy(t.Context())
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { v.Read(s) }), tensor.FailedPrecondition, `"v"`, "destroyed")
	}
}

func TestAPerDeviceVariableHoldsAValueOnEachReplica(t *testing.T) {
	twice := kit.CPU(t, 0)
	for _, d := range []customdevice.Device{kit.Parallel(t, 2), kit.Over(t, twice, twice)} {
		v := kit.Variable(t, d, "v", 0, variable.WithValuePerDevice())
		set(t, 20, v)
		kit.Run(t, d, func(s *ops.Scope) { v.AssignAdd(s, parallel.Pack(s, 3, -2)) })
		kit.Run(t, d, func(s *ops.Scope) { kit.Parts(t, s, v.Read(s), 23, 18) })
	}
}

func TestAReadIsASnapshotAndSeesTheStepsOwnAssignments(t *testing.T) {
	d := kit.Parallel(t, 2)
	v := kit.Variable(t, d, "v", 1)
	var before ops.Handle
	kit.Run(t, d, func(s *ops.Scope) {
		before = s.Keep(v.Read(s))
		v.AssignAdd(s, before)
		after := v.Read(s)
		v.Assign(s, ops.Const(s, 7))
		kit.Is(t, after, 2)
		after.Release()
		v.Read(s).Release()
		kit.Is(t, v.Read(s), 7)
	})
	set(t, 9, v)
	kit.Is(t, before, 1)
	before.Release()
}

func TestAMirroredVariableRefusesAPerDeviceValue(t *testing.T) {
	d := kit.Parallel(t, 2)
	v := kit.Variable(t, d, "weights", 0)
	kit.Refused(t, d, func(s *ops.Scope) { v.Assign(s, parallel.Pack(s, 1, 2)) }, `"weights"`, "reduce")
}

func TestAFailedStepChangesNoVariableOnAnyReplica(t *testing.T) {
	cause := errors.New("broken")
	d := kit.Over(t, kit.CPU(t, 0), kit.Failing(kit.CPU(t, 1), "Neg", cause))
	a, b := kit.Variable(t, d, "a", 1), kit.Variable(t, d, "b", 2, variable.WithValuePerDevice())
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
		a.Assign(s, ops.Const(s, 10))
		b.AssignAdd(s, ops.Const(s, 10))
		kit.Is(t, a.Read(s), 10)
		ops.Neg(s, a.Read(s))
	}), cause)
	kit.Run(t, d, func(s *ops.Scope) {
		kit.Parts(t, s, a.Read(s), 1, 1)
		kit.Parts(t, s, b.Read(s), 2, 2)
	})
}

func TestAStepAbortsIfItAssignsAfterAStaleRead(t *testing.T) {
	d := kit.CPU(t, 0)
	a, b := kit.Variable(t, d, "a", 1), kit.Variable(t, d, "b", 1)
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
		b.Assign(s, s.Keep(ops.Neg(s, a.Read(s))))
		set(t, 2, a)
	}), tensor.Aborted, `"a"`)
	holds(t, b, 1)
	kit.Run(t, d, func(s *ops.Scope) { // a plain assignment depends on nothing
		a.Assign(s, ops.Const(s, 3))
		set(t, 4, a)
	})
	holds(t, a, 3)
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
		a.Assign(s, ops.Const(s, 5))
		a.Destroy(t.Context())
	}), tensor.FailedPrecondition, "destroyed")
}

func TestConcurrentIncrementsThatRetryAreNeverLost(t *testing.T) {
	d := kit.Parallel(t, 2)
	v := kit.Variable(t, d, "count", 0)
	var users sync.WaitGroup
	for range 8 {
		users.Go(func() {
			for done := 0; done < 100; {
				if err := kit.Try(t, d, func(s *ops.Scope) { v.AssignAdd(s, ops.Const(s, 1)) }); err == nil {
					done++
				} else if !errors.Is(err, tensor.Aborted) {
					t.Error(err)
					return
				}
			}
		})
	}
	users.Wait()
	holds(t, v, 800)
}

func TestAReaderKeepsOneSnapshotOfAllVariablesAndNoMore(t *testing.T) {
	d := kit.CPU(t, 0)
	a, b := kit.Variable(t, d, "a", 0), kit.Variable(t, d, "b", 0)
	oneVersion := d.Memory().InUse
	kit.Run(t, d, func(s *ops.Scope) {
		a.Read(s)
		for i := range 10 {
			set(t, i+1, a, b)
		}
		kit.Equal(t, d.Memory().InUse, 2*oneVersion)
		b.Destroy(t.Context())
		kit.Is(t, b.Read(s), 0)
	})
	kit.Equal(t, d.Memory().InUse, oneVersion/2)
}

func TestReadersRunWhileTheModelTrains(t *testing.T) {
	d := kit.Parallel(t, 2)
	a, b := kit.Variable(t, d, "a", 0), kit.Variable(t, d, "b", 0)
	training, stop := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() {
			for training.Err() == nil {
				kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Sub(s, a.Read(s), b.Read(s)), 0) })
				kit.Refused(t, d, func(s *ops.Scope) { ops.Div(s, a.Read(s), ops.Const(s, 0)) })
			}
		})
	}
	for i := range 100 {
		set(t, i, a, b)
	}
	stop()
	readers.Wait()
}
