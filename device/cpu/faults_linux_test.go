package cpu_test

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// bytesTouched returns the size of the pages that the process has been given so far.
func bytesTouched(t *testing.T) int {
	var usage syscall.Rusage
	kit.OK(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return int(usage.Minflt) * os.Getpagesize()
}

func TestScratchIsKeptWhileTheLimitHasRoom(t *testing.T) {
	kit.Alone(t, func() {
		d, before := kit.CPU(t, 0, cpu.WithMemoryLimit(160*mib)), kit.Resident()
		step := func(s *ops.Scope) { ops.Sum(s, ops.Fill(s, tensor.Float32, 1, 2, 2, 4*mib), 0, 2) } // with 32 MiB of scratch
		kit.Run(t, d, step)
		first := bytesTouched(t)
		kit.Run(t, d, step)
		anew := bytesTouched(t) - first
		kit.Run(t, d, func(s *ops.Scope) { ones(s, 160*mib) })
		full := kit.Resident() - before
		kit.Run(t, d, step)
		kit.OK(t, d.Close())
		if closed := kit.Resident() - before; anew > 4*mib || full > 160*mib*4/3 || closed > 12*mib {
			t.Errorf("a second step touched %d MiB anew; %d were held at the limit, and %d after Close", anew/mib, full/mib, closed/mib)
		}
	})
}

func TestSteadyStepsTouchFewNewPages(t *testing.T) {
	for _, eager := range []bool{true, false} {
		t.Run(fmt.Sprint("eager=", eager), func(t *testing.T) {
			kit.Alone(t, func() {
				var touched []int
				trainOn(t, slices.Repeat(sequences{160, 64, 120}, 5), eager, func(cpu.MemoryStats) {
					touched = append(touched, bytesTouched(t))
				})
				last := len(touched) - 1
				anew := touched[last] - touched[last-6]
				t.Logf("the last six steps touched %d KiB anew", anew>>10)
				if anew > 12*mib { // the longest step works on several times that
					t.Fail()
				}
			})
		})
	}
}
