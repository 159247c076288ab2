package testutil_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/testutil"
)

func ExampleTestDevice() {
	ctx := context.Background()
	err := testutil.TestDevice(ctx, func() (customdevice.Device, error) { return logging.New(cpu.New(0)), nil })
	fmt.Println(err)
	// Output: <nil>
}

func ExampleInject() {
	faulty := testutil.Inject(cpu.New(0), testutil.AtOp("Neg", 1), testutil.Fail(nil))
	_, err := ops.Eval(context.Background(), faulty, func(s *ops.Scope) ops.Handle { return ops.Neg(s, ops.Const(s, 1)) })
	fmt.Println(errors.Is(err, testutil.ErrInjected), faulty.Strikes())
	// Output: true 1
}

func TestAGatherSurvivesEverySchedule(t *testing.T) {
	err := testutil.CheckSchedules(t, 4, func(ctx context.Context, c *collective.Comm) ([]int32, error) {
		return collective.AllGather(ctx, c, nil, []int32{int32(c.Rank())})
	})
	if err != nil {
		t.Error(err)
	}
}
