//go:build !purego && !noframepointers

package callsite

import (
	"testing"

	"github.com/lockstep/lockstep/internal/callsite/testdata/library"
)

func TestABrokenChainIsLeftToTheUnwinder(t *testing.T) {
	for name, pointer := range map[string]struct{ base, multiple uintptr }{
		"nil":             {0, 0},
		"below the stack": {8, 0},
		"above the stack": {1 << 40, 1},
		"unaligned":       {3, 1},
		"backwards":       {^uintptr(63), 1},
	} {
		if got, want := library.Clobbering(pointer.base, pointer.multiple, User), here(); got != want {
			t.Errorf("%s: got %q, want %s", name, got, want)
		}
	}
}

func TestAnAddressOutsideGoIsNotTrusted(t *testing.T) {
	for _, pc := range []uintptr{0, 1, 1 << 60} {
		if e := lookup(pc); !e.untrusted || e.line != "" {
			t.Errorf("got %+v", e)
		}
	}
}

func TestTheChainIsNotFollowedIntoC(t *testing.T) {
	for function, want := range map[string]bool{"runtime.cgocallbackg1": true, "runtime.cgocallback": true, "runtime.main": false} {
		if breaksChain(function) != want {
			t.Errorf("breaksChain(%q) is %t", function, !want)
		}
	}
}

// The safeguards must not make the unwinder the usual path.
func TestASoundChainNeedsNoUnwinder(t *testing.T) {
	defer func(was bool) { switchedOff = was }(switchedOff)
	for _, switchedOff = range []bool{false, true} {
		lines.Clear()
		library.Apart(User)
		if got, want := library.Nested(5, User), here(); got != want {
			t.Errorf("got %q, want %s", got, want)
		}
		unwound := false
		for range lines.Range {
			unwound = true
		}
		if unwound != switchedOff {
			t.Errorf("switched off: %t, unwound: %t", switchedOff, unwound)
		}
	}
}

func TestTheRuntimesSwitchIsRead(t *testing.T) {
	for godebug, want := range map[string]bool{
		"": false, "tracefpunwindoff=1": true, "gctrace=1,tracefpunwindoff=2": true, "gctrace=1": false,
		"tracefpunwindoff=1,tracefpunwindoff=0": false, "tracefpunwindoff=1,tracefpunwindoff=x": true,
	} {
		if forbidsFramePointers(godebug) != want {
			t.Errorf("forbidsFramePointers(%q) is %t", godebug, !want)
		}
	}
}
