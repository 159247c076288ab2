package testutil

import (
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
)

// A schedule says how one run of a program is disturbed. The same schedule gives the same order of events.
type schedule struct {
	seed     uint64
	oneSided bool   // at the seed's crash point the member only loses the call's result, as it can over a transport
	holds    bool   // started calls work on copies, and deliver as late as they may
	poisoned string // the line whose held calls fill their output with poison until then
	traces   bool   // calls are searched for the tracer
}

// A runObserver imposes a schedule on the calls of one run, and logs them.
type runObserver struct {
	schedule

	mu       sync.Mutex // guards the fields below and the logged calls, until the run is over
	log      callLog
	events   int
	started  []map[*ccl.Pending]*startedCall // by member, until they are waited for
	returned []bool                          // by member

	injected     *loggedCall // the call that was made to fail
	injectedText string
	anyFailed    bool
	misuse       error // the first write to the buffer of a held call
	chained      bool  // a call was queued on the buffer of a started one, which a hold or a lost result defeats
}

// A startedCall is a call in the background.
type startedCall struct {
	*loggedCall
	observation *ccl.Observation
	wanted      chan struct{} // closed once its member waits for it
}

func newRunObserver(s schedule, size int) *runObserver {
	started := make([]map[*ccl.Pending]*startedCall, size)
	for rank := range started {
		started[rank] = map[*ccl.Pending]*startedCall{}
	}
	return &runObserver{schedule: s, log: make(callLog, size), started: started, returned: make([]bool, size)}
}

func (s *runObserver) sleep(rank, event int) {
	time.Sleep(seededDelay(s.seed, len(s.log), rank, event))
}

// Call implements [ccl.Observer].
func (s *runObserver) Call(o *ccl.Observation) error {
	call, started, fails := s.begin(o)
	s.sleep(call.Member, 2*call.number)
	if fails {
		return s.fail(call, o)
	}
	if s.traces {
		call.sent = tracersIn(call.DType, o.Input())
	}
	var held *heldCall
	if s.holds && started != nil {
		held = s.hold(started)
	}
	err := o.Proceed()
	if s.traces {
		call.received = tracersIn(call.DType, o.Result())
	}
	s.sleep(call.Member, 2*call.number+1)
	s.end(call, err)
	if held != nil && err == nil {
		s.release(held)
	}
	return err
}

// fail crashes the member, unless the schedule lets the call succeed for the others.
func (s *runObserver) fail(call *loggedCall, o *ccl.Observation) error {
	if s.oneSided {
		o.Detach()
		_ = o.Proceed() // the member gets the injected error in any case
		s.sleep(call.Member, 2*call.number+1)
	}
	s.end(call, ErrInjected)
	return ErrInjected
}

// begin logs a call, and reports whether it is the one to fail.
func (s *runObserver) begin(o *ccl.Observation) (call *loggedCall, started *startedCall, fails bool) {
	description := o.Describe()
	rank := description.Member
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events++
	call = &loggedCall{Description: description, number: len(s.log[rank]), began: s.events, awaited: description.Started == nil}
	s.log[rank] = append(s.log[rank], call)
	if s.holds || s.oneSided {
		for _, earlier := range s.started[rank] {
			s.chained = s.chained || o.DependsOn(earlier.observation)
		}
	}
	// A function that makes a second call is refused, and keeps its first.
	if call.Started != nil && s.started[rank][call.Started] == nil {
		started = &startedCall{loggedCall: call, observation: o, wanted: make(chan struct{})}
		s.started[rank][call.Started] = started
	}
	fails = s.seed/seedsPerCrash == crashPoint(len(s.log), rank, call.number)
	if fails {
		s.injected, s.injectedText = call, o.String()
	}
	return call, started, fails
}

func (s *runObserver) end(call *loggedCall, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events++
	call.ended, call.err = s.events, err
	s.anyFailed = s.anyFailed || err != nil
}

// Wait implements [ccl.Observer].
func (s *runObserver) Wait(rank int, p *ccl.Pending) {
	s.mu.Lock()
	defer s.mu.Unlock()
	started := s.started[rank][p]
	if started == nil {
		return
	}
	delete(s.started[rank], p)
	started.awaited = !s.returned[rank] // after that, it is collective.Run that waits
	close(started.wanted)
}
