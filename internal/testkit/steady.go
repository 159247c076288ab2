package testkit

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
)

// A Traffic counts what one replica's device sends to the host, and what it declines.
type Traffic struct {
	customdevice.Device // to compute on
	fallback            *customdevice.Fallback
	downloads, ops      atomic.Int64
}

// WatchTraffic wraps a device, which still gets graphs whole.
func WatchTraffic(d customdevice.Device) *Traffic {
	traffic := &Traffic{}
	watched := customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Method == customdevice.MethodDownload {
			traffic.downloads.Add(1)
		}
		if call.Method == customdevice.MethodExecute && call.Op.Name != customdevice.OpCall && !isView(call.Op.Name) {
			traffic.ops.Add(1)
		}
		return next(ctx, call)
	}, customdevice.WithWholeCalls())
	traffic.fallback = Must(customdevice.NewFallback(watched))
	traffic.Device = traffic.fallback
	return traffic
}

func isView(op string) bool { return Must(customdevice.LookupOp(op)).View }

// CheckSteady takes a function that runs so many steps. Each further step must be whole graphs and one download, and
// nothing may ever fall back.
func (traffic *Traffic) CheckSteady(t testing.TB, run func(steps int)) {
	t.Helper()
	const few, more = 3, 4
	count := func(steps int) [2]int64 {
		run(steps)
		return [2]int64{traffic.downloads.Swap(0), traffic.ops.Swap(0)}
	}
	count(1)
	short, long := count(few), count(few+more)
	Equal(t, map[string]int64{"downloads": long[0] - short[0], "single ops": long[1] - short[1]}, map[string]int64{"downloads": more, "single ops": 0})
	Equal(t, traffic.fallback.Counts(), customdevice.FallbackCounts{})
}
