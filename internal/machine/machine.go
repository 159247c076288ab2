// Package machine reports the limits of the machine, or of the container, that the process runs in.
package machine

import (
	"math"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Unlimited stands for a limit that the system does not set, or does not tell.
const Unlimited = math.MaxInt64

// SmallJob is the memory that a process may try to use however little [Room] it has, since that leaves a reserve for
// Go's runtime which so small a process is unlikely to need.
const SmallJob = 48 << 20

// Memory returns the bytes of memory that the process may use: the least of the machine's, the container's, and the
// [Room] that it had when it first asked.
func Memory() int64 { return memory() }

var memory = sync.OnceValue(func() int64 {
	limit := uint64(max(Room(), SmallJob))
	for _, provider := range []memlimit.Provider{memlimit.FromSystem, memlimit.FromCgroup} {
		if bytes, err := provider(); err == nil && bytes > 0 {
			limit = min(limit, bytes)
		}
	}
	return int64(limit)
})
