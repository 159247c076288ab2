package cpu

import (
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
)

// A graphKey stands for a graph without keeping it alive.
type graphKey = weak.Pointer[customdevice.Graph]

// programs has a *program by graphKey, for as long as someone holds the graph. So whoever caches graphs decides how many
// programs there are, and all devices share them. The program is nil if an op has no kernel.
var programs sync.Map

func programOf(g *customdevice.Graph) *program {
	key := weak.Make(g)
	known, ok := programs.Load(key)
	if ok {
		return known.(*program)
	}
	p := compile(g)
	if p != nil {
		p.key = key
		p.forgetPlanning()
	}
	known, raced := programs.LoadOrStore(key, p)
	if !raced {
		runtime.AddCleanup(g, func(key graphKey) { programs.Delete(key) }, key)
	}
	return known.(*program)
}
