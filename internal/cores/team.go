package cores

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Waking a thread takes some tens of microseconds, so a goroutine spins for longer than that before it gives up its core.
// It never yields: beside busy goroutines that would cost it a whole time slice, for which its step would have to wait.
const (
	helperPatience = 100 * time.Microsecond
	ownerPatience  = 300 * time.Microsecond
)

// A Team is the helpers of one step. Each ends when it has had nothing to do for a moment, and at the latest with the
// step. The zero Team is ready for use.
type Team struct {
	size    atomic.Int32
	working atomic.Int32 // those of its helpers that are at a job
	ended   atomic.Bool
	alive   sync.RWMutex // read-locked for each of its goroutines, and locked for good by End
}

// helpers counts those of all teams.
var helpers atomic.Int32

// End waits for the team's goroutines to end, and lets it start no more.
func (t *Team) End() {
	if t.ended.Swap(true) {
		return
	}
	// A helper that has a core leaves at once. One that has none needs this one.
	if !poll(2*time.Microsecond, t.alive.TryLock) {
		t.alive.Lock()
	}
}

// recruit starts helpers until so many are free, or the team has the most that it may.
func (t *Team) recruit(free, most int) {
	if t == nil {
		return
	}
	started := false
	for range free - int(t.size.Load()-t.working.Load()) {
		if !t.enlist(most) {
			break
		}
		if !t.start(t.serve) {
			t.discharge()
			break
		}
		started = true
	}
	// The scheduler saves the newest goroutine for the core that started it, and others take that one only after a nap.
	if started {
		t.start(func() {})
	}
}

// enlist counts one more helper if there is room, which must be discharged.
func (t *Team) enlist(most int) bool {
	if int(t.size.Load()) >= most {
		return false
	}
	size, all := t.size.Add(1), helpers.Add(1)
	if int(size) <= most && int(all) < Count() {
		return true
	}
	t.discharge()
	return false
}

func (t *Team) discharge() {
	t.size.Add(-1)
	helpers.Add(-1)
}

func (t *Team) start(f func()) bool {
	if !t.alive.TryRLock() {
		return false
	}
	go func() {
		defer t.alive.RUnlock()
		f()
	}()
	return true
}

// Assist has the caller take a helper's place, if the step of ctx has one free, until done is true or there has been no work
// for a moment. It is for a goroutine that would otherwise park, and have another woken on its core.
func Assist(ctx context.Context, done func() bool) {
	c := crewOf(ctx)
	if c.team != nil && c.team.enlist(c.threads()-1) {
		c.team.serveUntil(done)
	}
}

// serve is the life of a helper.
func (t *Team) serve() {
	growStack()
	t.serveUntil(t.ended.Load)
}

// growStack does in one step what would otherwise take several, each slower, in the middle of a kernel.
//
//go:noinline
func growStack() {
	var room [12 << 10]byte
	runtime.KeepAlive(&room)
}

func (t *Team) serveUntil(done func() bool) {
	defer t.discharge()
	var j *Job
	look := func() bool {
		j = t.find()
		return j != nil || done()
	}
	for poll(helperPatience, look) && j != nil {
		t.working.Add(1)
		j.help()
		t.working.Add(-1)
		if j.parked.Load() && j.left.Load() == 0 {
			return // the owner has been woken on this core, and would wait for it
		}
	}
}

// find returns a job that has admitted the caller: one of the team's, or else one that is on offer.
func (t *Team) find() *Job {
	for _, team := range [...]*Team{t, nil} {
		for _, j := range *open.Load() {
			if j.crew.team == team && j.admits() {
				return j
			}
		}
	}
	return nil
}

// poll reports whether done became true in time. It also counts its rounds, since the clock of testing/synctest stands still.
func poll(patience time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	const betweenClocks = 64
	start := time.Now()
	for range patience.Nanoseconds() / betweenClocks {
		for range betweenClocks {
			if done() {
				return true
			}
		}
		if time.Since(start) > patience {
			break
		}
	}
	return false
}
