package cpu_test

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestSteadyStepsTouchFewNewPages(t *testing.T) {
	for _, eager := range []bool{true, false} {
		t.Run(fmt.Sprint("eager=", eager), func(t *testing.T) {
			kit.Alone(t, func() {
				var faults []int
				trainOn(t, slices.Repeat(sequences{256, 100, 200}, 5), eager, func(cpu.MemoryStats) {
					var usage syscall.Rusage
					kit.OK(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
					faults = append(faults, int(usage.Minflt))
				})
				last := len(faults) - 1
				touched := (faults[last] - faults[last-6]) * os.Getpagesize()
				t.Logf("the last six steps touched %d KiB anew", touched>>10)
				if touched > 12*mib { // the longest step works on several times that
					t.Fail()
				}
			})
		})
	}
}
