package cpu

import (
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
)

// A programKey stands for a graph without keeping it alive, and for who runs it.
type programKey struct {
	graph    weak.Pointer[customdevice.Graph]
	replicas string // those of a lineup, printed
	complete bool
}

// programs has a *program by programKey, for as long as someone holds the graph. So whoever caches graphs decides how many
// programs there are, and all devices share them. The program is nil if the graph is declined.
var programs sync.Map

func (u *union) programOf(g *customdevice.Graph, complete bool) *program {
	key := programKey{weak.Make(g), u.printedReplicas, complete}
	known, ok := programs.Load(key)
	if ok {
		return known.(*program)
	}
	p := compile(g, lineup{u.replicas, complete})
	if p != nil {
		p.key = key
	}
	known, raced := programs.LoadOrStore(key, p)
	if !raced {
		runtime.AddCleanup(g, func(key programKey) { programs.Delete(key) }, key)
	}
	return known.(*program)
}
