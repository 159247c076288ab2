package memory

import (
	"fmt"
	"math"
	"runtime/metrics"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/machine"
)

// An ExhaustedError says that the process cannot have some memory. Whoever passes it on adds the code ResourceExhausted.
type ExhaustedError struct {
	size  int
	cause string
}

func (e *ExhaustedError) Error() string {
	return fmt.Sprintf("cannot allocate %d bytes, since %s; use less, or give the process more", e.size, e.cause)
}

func pastTheMachine(size int) error {
	return &ExhaustedError{size, fmt.Sprintf("this machine has %d for the process", machine.Memory())}
}

func pastTheRoom(size int, room int64) error {
	return &ExhaustedError{size, fmt.Sprintf("ulimit -v or ulimit -d leaves the process only %d more", room)}
}

// Asking for the room takes system calls, so it is done once for so many bytes, and tiny allocations are not counted.
const (
	checkEvery   = 1 << 20
	leastCounted = 1 << 10
)

var (
	unchecked   atomic.Int64
	mappedInAll atomic.Int64 // by every Heap
	// mapping is held from looking at a limited room until some of it has been taken.
	mapping sync.Mutex
)

// TryNew is [New], with an error where Go's runtime would abort the process. The caller must hold no lock of a heap's
// owner.
func TryNew(size int) ([]byte, error) {
	if size < leastCounted {
		return New(size), nil
	}
	if int64(size) > machine.Memory() {
		return nil, pastTheMachine(size)
	}
	if unchecked.Add(int64(size)) < checkEvery {
		return New(size), nil
	}
	if machine.Room() == machine.Unlimited {
		unchecked.Store(0)
		return New(size), nil
	}
	data, err := newWithinRoom(size)
	if err == nil {
		return data, nil
	}
	makeWay(math.MaxInt)
	scratchHeap.Trim(0)
	collect()
	return newWithinRoom(size)
}

func newWithinRoom(size int) ([]byte, error) {
	mapping.Lock()
	defer mapping.Unlock()
	if !fitsGoHeap(size) {
		return nil, pastTheRoom(size, room())
	}
	unchecked.Store(0)
	return New(size), nil
}

// room returns how many more bytes the process may map.
func room() int64 {
	room := machine.Room()
	if room >= machine.SmallJob {
		return room
	}
	used := goHeap("objects") + goHeap("unused") + mappedInAll.Load()
	return max(room, machine.SmallJob-used)
}

// goHeap returns the bytes of Go's heap that are in a class of package runtime/metrics.
func goHeap(class string) int64 {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/" + class + ":bytes"}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

// fitsGoHeap reports whether Go's heap can grow by size, or has no need to. It never unmaps what it has freed, and does
// not tell in how many pieces that lies, so only half counts, less what is likely to be small pieces.
func fitsGoHeap(size int) bool {
	if int64(size) <= room() {
		return true
	}
	const crumbs = 8 << 20
	return int64(size)+crumbs <= (goHeap("free")+goHeap("released"))/2
}
