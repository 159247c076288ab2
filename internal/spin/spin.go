// Package spin waits briefly for another goroutine, since parking and waking a thread costs more than most ops.
// While it waits, it helps with work that others have shared.
package spin

import "github.com/lockstep/lockstep/internal/cores"

// Rounds are counted, not timed, so that a spin also ends under the fake clock of testing/synctest.
const (
	polls  = 1000
	yields = 4000
	pauses = 150
	pause  = 8000
)

// Until polls done for some hundreds of microseconds, and reports whether it became true. It yields as it goes, so
// the awaited goroutine can run on the same core, and gives up at once where [Yield] does. A caller that gets false
// must park.
func Until(done func() bool) bool {
	for range polls {
		if done() {
			return true
		}
	}
	for idle := 0; idle < yields && !done(); idle++ {
		if cores.Help() {
			idle = 0
		}
		if !Yield() {
			break
		}
	}
	return done()
}

// Patiently is [Until] with some microseconds between polls. Each poll takes a cache line from the goroutine that
// is awaited, so this suits waiting for one that has more to do.
func Patiently(done func() bool) bool {
	for idle := 0; idle < pauses && !done(); idle++ {
		if !Yield() {
			break
		}
		if cores.Help() {
			idle = 0
			continue
		}
		for range pause { // the loop is the delay
		}
	}
	return done()
}

// OptOut is embedded in a device whose calls come or go over a network. Spinning for those would only keep the
// goroutines that carry them off the core.
type OptOut struct{}

func (OptOut) optOut() {}

// OptsOut is the interface of whatever embeds [OptOut].
type OptsOut interface{ optOut() }
