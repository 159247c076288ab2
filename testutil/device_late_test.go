package testutil_test

import (
	"context"
	"errors"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func checkLate(t *testing.T, open func() device) error {
	return testutil.CheckLateReplicas(t.Context(), func() (device, error) { return open(), nil })
}

func wantCaught(t *testing.T, op string, err error) {
	t.Helper()
	want := regexp.MustCompile(`^in ` + op + `\b.*, with replica \d of \d late: .*result \d on replica \d is wrong: element \[`)
	if err == nil || !want.MatchString(err.Error()) {
		t.Errorf("got %v, want a match for %v", err, want)
	}
}

func TestEveryCollectiveMustWaitForItsPeersInRealTime(t *testing.T) {
	kit.SkipIfShort(t)
	for _, op := range []string{
		"AllReduce", "Broadcast", "AllGather", "Reduce", "ReduceScatter", "GatherToRoot", "ScatterFromRoot", "AllToAll", "Permute",
		"LookUp", "SendRows",
	} {
		t.Run(op, func(t *testing.T) {
			wantCaught(t, op, checkLate(t, (&interconnect{op: op, flaw: readsPeersEarly}).open))
		})
	}
}

func TestFlawsOfAllReduceAreCaughtInRealTime(t *testing.T) {
	kit.SkipIfShort(t)
	for name, f := range map[string]flaw{"reads early": readsPeersEarly, "reuses early": reusesOperandsEarly, "uses early": usesResultsEarly} {
		t.Run(name, func(t *testing.T) {
			link := &interconnect{op: "AllReduce", flaw: f}
			wantCaught(t, "AllReduce", checkLate(t, link.open))
			wantCaught(t, "AllReduce", checkLate(t, func() device { return over(link.open(), link.open()) }))
		})
	}
}

// counted notes the calls of Close.
type counted struct {
	device
	closes atomic.Int32
}

func (c *counted) Unwrap() device { return c.device }

func (c *counted) Close() error {
	c.closes.Add(1)
	return c.device.Close()
}

func TestFurtherDevicesAreClosedOnce(t *testing.T) {
	for name, open := range map[string]func() device{
		"after a pass":    leaf,
		"after a failure": spoil("AllReduce", testutil.Fail(nil)),
	} {
		t.Run(name, func(t *testing.T) {
			var opened []*counted
			err := checkLate(t, func() device {
				opened = append(opened, &counted{device: open()})
				return opened[len(opened)-1]
			})
			kit.Equal(t, errors.Is(err, testutil.ErrInjected), name == "after a failure")
			kit.Equal(t, len(opened), 3)
			kit.Equal(t, opened[1].closes.Load(), 1)
			kit.Equal(t, opened[2].closes.Load(), 1)
		})
	}
}

func TestADeviceThatOpensOnlyOnceIsListedTwice(t *testing.T) {
	for name, again := range map[string]func(first device) (device, error){
		"an error":        func(device) (device, error) { return nil, errors.New("the device is busy") },
		"a panic":         func(device) (device, error) { panic("the device is busy") },
		"the same device": func(first device) (device, error) { return first, nil },
	} {
		t.Run(name, func(t *testing.T) {
			var first *counted
			var replicas atomic.Int32
			kit.OK(t, testutil.CheckLateReplicas(t.Context(), func() (device, error) {
				if first != nil {
					return again(first)
				}
				first = &counted{device: spoil("AllReduce", func(ctx context.Context, c call, next next) (buffers, error) {
					replicas.Store(int32(c.Site.Replicas))
					return next(ctx, c)
				})()}
				return first, nil
			}))
			kit.Equal(t, replicas.Load(), 2)
			kit.Equal(t, first.closes.Load(), 2) // as after every rule, since closing again must be safe
		})
	}
}

func TestAnOpenMayWaitForTheFirstDeviceToBeClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inUse, opens := make(chan struct{}, 1), 0
		kit.OK(t, checkLate(t, func() device {
			inUse <- struct{}{}
			opens++
			release := sync.OnceFunc(func() { <-inUse })
			return &sloppy{close: func() error { release(); return nil }}
		}))
		synctest.Wait()
		kit.Equal(t, []int{opens, len(inUse)}, []int{2, 0})
	})
}

func TestTheBacklogFitsASmallMemory(t *testing.T) {
	fabric := new(kit.Fabric)
	kit.OK(t, checkLate(t, func() device {
		return fabric.Attach(customdevice.Intercept(cpu.New(0), func(ctx context.Context, c call, next next) (buffers, error) {
			if c.Bytes() > 20_000 {
				return nil, tensor.Errorf(tensor.ResourceExhausted, "the buffer is too large")
			}
			return next(ctx, c)
		}), "fabric")
	}))
}
