// Package machine reports the limits of the machine, or of the container, that the process runs in.
package machine

import (
	"math"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Memory returns the bytes of memory that the process may use, or math.MaxInt64 where the system does not say.
func Memory() int64 { return memory() }

var memory = sync.OnceValue(func() int64 {
	limit := uint64(math.MaxInt64)
	for _, provider := range []memlimit.Provider{memlimit.FromSystem, memlimit.FromCgroup} {
		if bytes, err := provider(); err == nil && bytes > 0 {
			limit = min(limit, bytes)
		}
	}
	return int64(limit)
})
