package compile

import (
	"encoding/binary"
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
)

// A Target says who runs a program.
type Target struct {
	Members
	Complete  bool // no other replica takes part in the collectives, and nobody watches those
	Networked bool // some replica is in another process
	Alone     bool // there is no other replica, and nobody watches the collectives

	// GPU says that each instruction is launched as a kernel, whose temporaries lie in registers. The passes that only serve
	// a CPU's caches are left out.
	GPU bool
}

// Members are the replicas that run a program together, among those of its graph. They can be compared.
type Members struct{ replicas string } // four bytes for each

// MembersOf returns the given replicas as members.
func MembersOf(replicas ...int) Members {
	var packed []byte
	for _, replica := range replicas {
		packed = binary.NativeEndian.AppendUint32(packed, uint32(replica))
	}
	return Members{string(packed)}
}

func (m Members) count() int { return len(m.replicas) / 4 }

func (m Members) replica(member int) int {
	return int(binary.NativeEndian.Uint32([]byte(m.replicas[4*member:][:4])))
}

// A Key stands for a program, and keeps neither it nor its graph alive.
type Key struct {
	graph  weak.Pointer[customdevice.Graph]
	target Target
}

// programs has a *Program by Key, for as long as someone holds the graph. So whoever caches graphs decides how many
// programs there are, and all devices share them.
var programs sync.Map

// For returns the program of a graph, which it compiles once. That is nil if one of the ops has no host kernel.
func For(g *customdevice.Graph, target Target) *Program {
	key := Key{weak.Make(g), target}
	known, ok := programs.Load(key)
	if ok {
		return known.(*Program)
	}
	p := compile(g, target)
	if p != nil {
		p.Key = key
	}
	known, raced := programs.LoadOrStore(key, p)
	if !raced {
		runtime.AddCleanup(g, func(key Key) { programs.Delete(key) }, key)
	}
	return known.(*Program)
}
