package cores

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

// A Job is work in parts.
type Job struct {
	// These never change.
	work  func(part int)
	crew  crew
	spans []span

	allTaken   atomic.Bool
	left       atomic.Int64 // parts that are not done
	parked     atomic.Bool  // the owner has stopped spinning
	panicked   atomic.Pointer[any]
	unfinished sync.Mutex // locked until the last part is done
}

// A span is consecutive parts. Each goroutine begins with a span of its own, if it can that of its core. So from one kernel
// to the next, and from step to step, a core tends to meet the data that it has in its cache.
type span struct {
	next  atomic.Int64
	stop  int64
	begun atomic.Bool
	_     [44]byte
}

// open has the jobs of the whole process that are not finished, oldest first. The slice never changes.
var open atomic.Pointer[[]*Job]

func init() { open.Store(new([]*Job)) }

func updateOpen(change func([]*Job) []*Job) {
	for {
		old := open.Load()
		if open.CompareAndSwap(old, new(change(append(make([]*Job, 0, len(*old)+1), *old...)))) {
			return
		}
	}
}

// Share calls work for each part, and returns when all are done. The parts must be independent and must not block,
// though they may share work of their own. If one panics, so does Share.
func Share(ctx context.Context, parts int, work func(part int)) {
	if parts == 1 {
		work(0)
		return
	}
	c := crewOf(ctx)
	threads := c.threads()
	if threads == 1 || parts == 0 {
		for part := range parts {
			work(part)
		}
		return
	}
	j := post(c, parts, min(parts, threads), work)
	c.team.recruit(parts-1, threads-1)
	j.Finish()
}

// Offer is [Share] for work that is not needed yet. Until Finish, only goroutines that are spinning do any.
func Offer(parts int, work func(part int)) *Job { return post(crew{}, parts, 1, work) }

func post(c crew, parts, spans int, work func(part int)) *Job {
	j := &Job{work: work, crew: c, spans: make([]span, spans)}
	for i := range j.spans {
		j.spans[i].next.Store(int64(parts * i / spans))
		j.spans[i].stop = int64(parts * (i + 1) / spans)
	}
	j.left.Store(int64(parts))
	if parts > 0 {
		j.unfinished.Lock()
	}
	updateOpen(func(jobs []*Job) []*Job { return append(jobs, j) })
	return j
}

// Finish does the parts that nobody has taken, and waits for the others. Call it once.
func (j *Job) Finish() {
	j.takeParts()
	for j.left.Load() > 0 {
		if !poll(ownerPatience, func() bool { return j.left.Load() == 0 || j.helpInner() }) {
			j.parked.Store(true)
			j.unfinished.Lock()
		}
	}
	updateOpen(func(jobs []*Job) []*Job { return slices.DeleteFunc(jobs, func(other *Job) bool { return other == j }) })
	if value := j.panicked.Load(); value != nil {
		panic(*value)
	}
}

// helpInner works on a job that one of j's parts may be waiting for. A part of an older job could take much longer than j.
func (j *Job) helpInner() bool {
	for _, other := range slices.Backward(*open.Load()) {
		if other == j {
			break
		}
		if other.crew == j.crew && other.crew.team != nil && !other.allTaken.Load() {
			other.takeParts()
			return true
		}
	}
	return false
}

// Help works on any job of the process, and reports whether there was one. It is for a goroutine that is spinning.
func Help() bool {
	for _, j := range *open.Load() {
		if j.admits() {
			j.help()
			return true
		}
	}
	return false
}

// admits reports whether the job has work and room for one more goroutine, which must then call help.
func (j *Job) admits() bool { return !j.allTaken.Load() && j.crew.limit.enter() }

// isOffer reports whether the job is from [Offer]. One from [Share] has a span for each of several goroutines.
func (j *Job) isOffer() bool { return len(j.spans) == 1 }

func (j *Job) help() {
	defer j.crew.limit.leave()
	if !j.isOffer() {
		j.takeParts()
	} else if !j.takePart(&j.spans[0]) { // only one, since the caller may soon have better things to do
		j.allTaken.Store(true)
	}
}

// chooseSpan returns one that nobody has begun, if there is any.
func (j *Job) chooseSpan() int {
	if j.isOffer() {
		return 0
	}
	own := current()
	for i := range j.spans {
		if !j.spans[(own+i)%len(j.spans)].begun.Swap(true) {
			return own + i
		}
	}
	return own
}

// takeParts does parts until none is untaken.
func (j *Job) takeParts() {
	first := j.chooseSpan()
	for i := range j.spans {
		for j.takePart(&j.spans[(first+i)%len(j.spans)]) {
		}
	}
	j.allTaken.Store(true)
}

// takePart reports whether the span had one left.
func (j *Job) takePart(s *span) bool {
	if s.next.Load() >= s.stop {
		return false
	}
	part := s.next.Add(1) - 1
	if part < s.stop {
		j.do(int(part))
	}
	return part < s.stop
}

func (j *Job) do(part int) {
	defer func() {
		if value := recover(); value != nil {
			j.panicked.Store(new(value))
		}
		if j.left.Add(-1) == 0 {
			j.unfinished.Unlock()
		}
	}()
	j.work(part)
}
