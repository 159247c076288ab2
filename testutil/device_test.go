package testutil_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type (
	device  = customdevice.Device
	call    = customdevice.Call
	next    = customdevice.Next
	buffers = []customdevice.Buffer
)

func leaf() device { return testutil.TrackBuffers(cpu.New(0)) }

func async(d device) device         { return kit.Must(customdevice.NewAsync(d)) }
func over(devices ...device) device { return kit.Must(parallel.New(devices)) }

func threaded(d device) device {
	return kit.Must(customdevice.OnOneThread(func() (device, error) { return d, nil }))
}

func testDevice(t *testing.T, open func() device) error {
	return testutil.TestDevice(t.Context(), func() (device, error) { return open(), nil })
}

func TestOurDevicesPassAloneAndStacked(t *testing.T) {
	fabric := new(kit.Fabric) // devices that name one library must be able to meet
	for name, open := range map[string]func() device{
		"cpu":        func() device { return cpu.New(0) },
		"copy only":  func() device { return testutil.TrackBuffers(&kit.CopyOnly{}) },
		"async":      func() device { return async(leaf()) },
		"logging":    func() device { return logging.New(leaf()) },
		"one thread": func() device { return threaded(leaf()) },
		"native":     func() device { return fabric.Attach(leaf(), "fabric") },
		"cards":      (&interconnect{op: "AllReduce", flaw: flawless}).open,
		"parallel":   func() device { return over(leaf(), leaf()) },
		"instruments": func() device {
			return testutil.Compare(testutil.Inject(leaf(), testutil.AtRandom(1, 0.01), testutil.Delay(time.Microsecond)), &kit.CopyOnly{}, 1e-5)
		},
		"stacked": func() device {
			return testutil.TrackBuffers(logging.New(over(async(over(logging.New(leaf()))), threaded(async(&kit.CopyOnly{})))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if name == "cpu" { // so that each kernel meets each type, whichever kernels are built
				kit.OK(t, testDevice(t, open))
				return
			}
			kit.OK(t, testDevice(t, func() device { return kit.Sampled(open()) }))
		})
	}
}

func TestTheSuiteRunsEveryOp(t *testing.T) {
	kit.SkipIfShort(t)
	var seen sync.Map
	note := func(d device) device {
		return logging.New(d, logging.WithFilter(func(e logging.Entry) bool { seen.Store(e.Name, true); return false }))
	}
	kit.OK(t, testDevice(t, func() device { return note(over(note(cpu.New(0)))) }))
	for _, def := range customdevice.Ops() {
		if _, ok := seen.Load(def.Name); !ok && def.Name != customdevice.OpUnwrap { // which only a program that holds the wrapped device sends
			t.Errorf("no case runs %s", def.Name)
		}
	}
}

func TestADeviceNeedNotStoreEveryType(t *testing.T) {
	kit.SkipIfShort(t)
	kit.OK(t, testDevice(t, func() device {
		return customdevice.Intercept(&kit.CopyOnly{}, func(ctx context.Context, c call, next next) (buffers, error) {
			if c.Method == customdevice.MethodUpload && c.Operands[0].Type().DType != tensor.Float32 {
				return nil, tensor.Errorf(tensor.Unimplemented, "only float32")
			}
			return next(ctx, c)
		})
	}))
}
