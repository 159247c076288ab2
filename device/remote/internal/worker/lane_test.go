package worker

import (
	"math"
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/cores"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// A client of the first release names no sharers, which reads as 0.
func TestAnyNumberOfSharersLeavesALaneFromOneCoreToAll(t *testing.T) {
	t.Setenv("GOMAXPROCS", "")
	old := runtime.GOMAXPROCS(12)
	defer runtime.GOMAXPROCS(old)
	w := kit.Must(New(cpu.Devices(1), testConfig(16<<20)))
	defer func() { kit.OK(t, w.closeDevices()) }()
	for sharers, want := range map[uint64]int{0: 12, 1: 12, 5: 2, 13: 1, 1 << 32: 1, 1 << 63: 1, math.MaxUint64: 1} {
		s := w.newSession(t.Context())
		kit.OK(t, s.openLane(1, &protocol.Open{Replicas: 1, Sharers: sharers}))
		if got := cores.Threads(s.lane(1).ctx); got != want {
			t.Errorf("with %d sharers a lane has %d threads, want %d", sharers, got, want)
		}
		s.close()
	}
}
