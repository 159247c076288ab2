package cores

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/launcher"
)

// Count returns how many cores the process may keep busy: GOMAXPROCS, or its share of the machine if a launcher has
// started others beside it.
func Count() int {
	procs := runtime.GOMAXPROCS(0)
	if confined.Load() {
		return procs
	}
	return launched().share(procs)
}

var confined atomic.Bool // GOMAXPROCS is the share already

// Confine lowers GOMAXPROCS to [Count]. Threads that the runtime wakes to look for work would otherwise take the cores of
// the neighbouring processes. It is for a program's main function.
func Confine() {
	if share := Count(); share < runtime.GOMAXPROCS(0) {
		confined.Store(true)
		runtime.GOMAXPROCS(share)
	}
}

// A placement is what is known of the process and its neighbours when it starts.
type placement struct {
	neighbours int  // processes of the job on this machine, itself included
	own, all   int  // cores that it may run on, and that its launcher may
	chosen     bool // the user has set GOMAXPROCS
}

var launched = sync.OnceValue(func() placement {
	return placement{
		neighbours: launcher.Detect().LocalSize,
		own:        runtime.NumCPU(),
		all:        parentCores(),
		chosen:     userHasChosen(),
	}
})

// share divides the launcher's cores and not the process's, which the launcher may have divided already.
func (p placement) share(procs int) int {
	if p.chosen || p.neighbours == 1 {
		return procs
	}
	all := max(p.all, p.own)
	if procs < p.own { // a container's quota, which holds for all together
		all = procs
	}
	return min(max(all/p.neighbours, 1), procs)
}
