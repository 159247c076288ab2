package spin

import (
	"testing"
	"time"
)

// A fakeCore takes a set time to come back from a yield.
type fakeCore struct {
	yielder
	clock, away time.Duration
	yields      int
}

func newFakeCore(away time.Duration) *fakeCore {
	c := &fakeCore{away: away}
	c.now = func() time.Duration { return c.clock }
	c.gosched = func() {
		c.clock += c.away
		c.yields++
	}
	return c
}

// wait tries a yield every 10 µs, and returns how many were refused.
func (c *fakeCore) wait(times int) (refused int) {
	for range times {
		c.clock += 10 * time.Microsecond
		if !c.yield() {
			refused++
		}
	}
	return refused
}

func TestIdleCoresAlwaysYield(t *testing.T) {
	if refused := newFakeCore(100 * time.Microsecond).wait(100_000); refused != 0 {
		t.Errorf("%d yields were refused", refused)
	}
}

func TestBusyCoresLoseLittleTimeToYields(t *testing.T) {
	c := newFakeCore(15 * time.Millisecond)
	c.wait(1_000_000)
	if lost := time.Duration(c.yields) * c.away; lost > c.clock/40 {
		t.Errorf("%d yields took %v of %v", c.yields, lost, c.clock)
	}
}

func TestYieldingResumesOnceTheCoresAreIdle(t *testing.T) {
	for _, c := range []struct {
		name          string
		away          time.Duration
		waits, atMost int
	}{
		{"after one stall", 3 * time.Millisecond, 1, 2400},
		{"after a long busy time", 15 * time.Millisecond, 1_000_000, 96_000},
		{"after the process was stopped", time.Hour, 1, 200_000},
	} {
		core := newFakeCore(c.away)
		core.wait(c.waits)
		core.away = 0
		if refused := core.wait(1_000_000); refused > c.atMost {
			t.Errorf("%s, %d yields were refused; want at most %d", c.name, refused, c.atMost)
		}
	}
}
