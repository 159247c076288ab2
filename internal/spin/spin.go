// Package spin waits briefly for another goroutine, since parking and waking a thread costs more than most ops.
package spin

import "runtime"

// Rounds are counted, not timed, so that a spin also ends under the fake clock of testing/synctest.
const (
	polls  = 200
	yields = 4000
	pauses = 150
	pause  = 8000
)

// Until polls done for some hundreds of microseconds, and reports whether it became true. It yields as it goes, so
// the awaited goroutine can run on the same core. A caller that gets false must park.
func Until(done func() bool) bool {
	for range polls {
		if done() {
			return true
		}
	}
	for range yields {
		runtime.Gosched()
		if done() {
			return true
		}
	}
	return false
}

// Patiently is [Until] with some microseconds between polls. Each poll takes a cache line from the goroutine that
// is awaited, so this suits waiting for one that has more to do.
func Patiently(done func() bool) bool {
	for range pauses {
		if done() {
			return true
		}
		runtime.Gosched()
		for range pause { // the loop is the delay
		}
	}
	return done()
}
