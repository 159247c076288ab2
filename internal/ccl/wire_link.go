package ccl

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/tensor"
)

// A wireLink is the link of one membership over a transport. It gives the algorithms ordered streams of bytes within a
// round. Its methods take ranks in the membership's group.
//
// After the first error every send and receive does nothing, and the algorithm runs out.
type wireLink struct {
	// These are set before the member's first call.
	endpoint   *endpoint
	membership *membership
	inbox      *inbox
	peers      *peerGroup
	parent     *peerGroup // of a pair
	layout     func() *layout

	// These belong to the call that is running.
	ctx        context.Context
	stop       context.CancelCauseFunc // ends ctx, if it leads other members
	round      uint64
	stalled    *time.Timer // nil until it has had to wait
	err        error
	othersKnow bool       // of err, so that they need no abort
	requests   []*request // of the members that it speaks for, its own first
	claimed    []*handoff // of the others
	handedOff  *handoff   // to its leader, or nil
	scratch    scratch
}

// scratch saves a small call its allocations.
type scratch struct {
	header  [HeaderSize]byte
	operand [1]operand
	buffers [2][]byte // its input and output
	sums    sums
}

func (w *wireLink) exchange(ctx context.Context, round uint64) error {
	e := w.endpoint
	limited := &deadline{parent: ctx, timeout: e.timeout}
	defer limited.release()
	defer w.endCall()
	w.ctx, w.round, w.err, w.othersKnow = limited, round, nil, false
	e.mu.Lock()
	w.inbox.entered = round + 1
	w.othersKnow, w.err = w.failure()
	if w.err == nil {
		w.err = ctx.Err()
	}
	e.mu.Unlock()

	if e.version == version1 {
		w.runVersion1()
	} else {
		w.run()
	}
	if w.err != nil {
		w.fail(ctx)
	}
	return w.err
}

var errUnwound = tensor.Errorf(tensor.Aborted, "a member of this process panicked in the call, or ended its goroutine")

// endCall also runs after a panic, as in a user's logger. No member may then be left waiting for its buffers, or using another's.
func (w *wireLink) endCall() {
	w.takeBack(errUnwound)
	w.discard(w.round + 1)
	if w.stalled != nil {
		w.stalled.Stop()
	}
	w.ctx, w.stop, w.stalled, w.scratch = nil, nil, nil, scratch{}
}

// fail ends a round that has an error. If this member found that, it explains it and fails the round for the others.
// The end of its own context outranks their news, which may be an echo of that, and has its cause only as text.
func (w *wireLink) fail(ctx context.Context) {
	switch cause := context.Cause(w.ctx); {
	case ctx.Err() != nil:
		w.err = w.membership.gaveUp(ctx, nil)
	case w.othersKnow || cause == nil:
	case cause == errTimeout: //nolint:errorlint // the very error that ended it
		_, missing := w.query(ctx)
		w.err = w.membership.timedOut(w.endpoint.timeout, missing)
	default:
		w.err = cause // of a member that has withdrawn its handoff
	}
	w.takeBack(w.err)
	if !w.othersKnow {
		h, payload := withCause(header{typ: msgAbort, group: w.membership.id, round: w.round}, w.err)
		w.endpoint.notify(w.endpoint.ctx, w.membership.ranks, h, payload)
	}
}

func (w *wireLink) query(ctx context.Context) (report Report, missing []int) {
	report, entered := w.endpoint.query(ctx, w.membership.id, w.round)
	return report, slices.DeleteFunc(slices.Clone(w.membership.ranks), func(rank int) bool { return entered[rank] })
}

func (w *wireLink) discard(before uint64) {
	w.endpoint.mu.Lock()
	defer w.endpoint.mu.Unlock()
	w.inbox.discard(before)
}

func (w *wireLink) interrupt(cause error) {
	w.endpoint.mu.Lock()
	defer w.endpoint.mu.Unlock()
	w.inbox.interrupted = errDeparted(w.membership.member.rank, cause)
	w.inbox.signal()
}

func (w *wireLink) leave(cause error) {
	h, payload := withCause(header{typ: msgLeft, group: w.membership.id, round: w.membership.rounds}, cause)
	w.discard(math.MaxUint64)
	w.endpoint.announce(w.membership.ranks, h, payload)
}

func (w *wireLink) forget() {
	w.discard(math.MaxUint64)
	w.endpoint.peers.forget(w.membership.id)
	w.endpoint.dropInbox(w.membership.id)
}

// failure returns whether the others know that the round cannot succeed, and why it cannot. It needs the endpoint's
// mutex.
func (w *wireLink) failure() (known bool, err error) {
	if err := w.inbox.aborts[w.round]; err != nil {
		return true, err
	}
	if err := w.endpoint.peers.checkPresent(w); err != nil {
		return errors.Is(err, tensor.Aborted), err // a link may have broken for this member alone
	}
	return false, cmp.Or(w.endpoint.broken, w.inbox.interrupted)
}

// sendChunk sends at most MaxPayload bytes, with the value for their header.
func (w *wireLink) sendChunk(to int, chunk []byte, value uint64) {
	if w.err != nil {
		return
	}
	rank := w.membership.ranks[to]
	h := header{typ: msgData, group: w.membership.id, round: w.round, value: value}
	err := w.endpoint.send(w.ctx, rank, h, w.scratch.header[:], chunk)
	if err == nil {
		return
	}
	// If the member has just left, its reason is on the way, and says more.
	grace, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
	defer cancel()
	w.await(nobody, nil, grace.Done())
	if w.err == nil {
		w.err = tensor.Errorf(tensor.Unavailable, "member %d cannot send to member %d: %w", w.membership.member.rank, rank, err)
	}
}

// nobody stands for the member whose message is awaited, when none is.
const nobody = -1

// await returns when ready, which may be nil and runs under the endpoint's mutex, is true, or limit is closed, or the
// round has failed.
func (w *wireLink) await(from int, ready func() bool, limit <-chan struct{}) {
	for w.err == nil {
		w.endpoint.mu.Lock()
		done := ready != nil && ready()
		if !done {
			w.othersKnow, w.err = w.failure()
		}
		w.endpoint.mu.Unlock()
		if done || w.err != nil || !w.poll(from) && !w.park(limit) {
			return
		}
	}
}

// poll reports whether it has had the transport fetch news for the call.
func (w *wireLink) poll(from int) bool {
	e := w.endpoint
	if from == nobody || e.poller == nil {
		return false
	}
	process := e.peers.owners[w.membership.ranks[from]]
	if process == e.rank {
		return false
	}
	e.poller.Poll(w.ctx, process, w.inbox.changed)
	select {
	case <-w.inbox.changed:
		return true
	default:
		return false
	}
}

// park waits for news, and reports false if limit is closed first.
func (w *wireLink) park(limit <-chan struct{}) bool {
	if w.stalled == nil {
		w.stalled = time.NewTimer(w.endpoint.stall)
	}
	select {
	case <-w.inbox.changed:
	case <-limit:
		return false
	case <-w.stalled.C:
		report, missing := w.query(w.ctx)
		w.membership.warn(w.ctx, missing, report)
	case <-w.ctx.Done():
		w.err = w.ctx.Err()
	}
	return true
}

// next waits for a member's next chunk, and takes it if asked.
func (w *wireLink) next(from int, take bool) (m message) {
	w.await(from, func() (ok bool) {
		m, ok = w.inbox.next(w.membership.ranks[from], w.round, take)
		return ok
	}, nil)
	return m
}

// receiveChunk returns a chunk of exactly the given size, for the caller to release.
func (w *wireLink) receiveChunk(from, size int) message {
	m := w.next(from, true)
	if w.err == nil && len(m.payload) != size {
		w.garbled(from)
	}
	return m
}

// chunks yields the parts of data that go in one message each. Even no data takes one.
func chunks(data []byte) iter.Seq[[]byte] {
	if len(data) == 0 {
		return slices.Values([][]byte{nil})
	}
	return slices.Chunk(data, MaxPayload)
}

func (w *wireLink) send(to int, data []byte) {
	for chunk := range chunks(data) {
		w.sendChunk(to, chunk, uint64(len(data)))
	}
}

func (w *wireLink) receive(from int, data []byte) {
	for chunk := range chunks(data) {
		m := w.receiveChunk(from, len(chunk))
		if w.err == nil {
			copy(chunk, m.payload)
		}
		m.release()
	}
}

// incoming returns the size of what a member is sending.
func (w *wireLink) incoming(from int) int { return w.checkSize(from, w.next(from, false).value) }

// checkSize fails the round if a member announces more bytes than could be held.
func (w *wireLink) checkSize(from int, size uint64) int {
	if size > uint64(machine.Memory()) {
		w.err = tensor.Errorf(tensor.ResourceExhausted, "member %d sends %d bytes, which is more than this machine's memory", w.membership.ranks[from], size)
		return 0
	}
	return int(size)
}

// fit gives a buffer its output, and reports whether the round can go on.
func (w *wireLink) fit(b *Buffer, size int) bool {
	if w.err == nil {
		w.err = b.fit(size)
	}
	return w.err == nil
}
