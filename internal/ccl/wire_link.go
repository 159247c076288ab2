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

// A wire is the link of one place over a transport. It gives the algorithms ordered streams of bytes within a
// round. Its methods take ranks in the place's group.
//
// After the first error every send and receive does nothing, and the algorithm runs out.
type wire struct {
	endpoint   *endpoint
	place      *place
	inbox      *inbox
	attendance *attendance
	parent     *attendance // of a pair

	ctx     context.Context
	round   uint64
	stalled *time.Timer
	err     error
	told    bool // the others know of err already
}

var errTimeout = errors.New("the group's timeout passed")

func (w *wire) exchange(ctx context.Context, round uint64) error {
	e := w.endpoint
	limited, cancel := context.WithTimeoutCause(ctx, e.timeout, errTimeout)
	defer cancel()
	w.ctx, w.round, w.err, w.told, w.stalled = limited, round, nil, false, time.NewTimer(e.stall)
	defer w.stalled.Stop()
	e.mu.Lock()
	w.inbox.entered = round + 1
	if w.told, w.err = w.failure(); w.err == nil {
		w.err = ctx.Err()
	}
	e.mu.Unlock()

	if w.agree(); w.err == nil {
		w.move()
	}
	if w.err != nil && !w.told {
		w.abort(ctx)
	}
	w.discard(round + 1)
	w.ctx = nil
	return w.err
}

// abort explains an error that this member found, and fails the round for the others.
func (w *wire) abort(ctx context.Context) {
	switch p := w.place; {
	case ctx.Err() != nil:
		w.err = p.gaveUp(ctx, nil)
	case w.ctx.Err() != nil:
		_, missing := w.survey(ctx)
		w.err = p.timedOut(w.endpoint.timeout, missing)
	}
	h, payload := withCause(header{purpose: forAbort, group: w.place.id, round: w.round}, w.err)
	w.endpoint.notify(w.endpoint.ctx, w.place.ranks, h, payload)
}

func (w *wire) survey(ctx context.Context) (report Report, missing []int) {
	report, entered := w.endpoint.survey(ctx, w.place.id, w.round)
	return report, slices.DeleteFunc(slices.Clone(w.place.ranks), func(rank int) bool { return entered[rank] })
}

// discard drops what has arrived, and will arrive, for the rounds before the given one.
func (w *wire) discard(before uint64) {
	w.endpoint.mu.Lock()
	defer w.endpoint.mu.Unlock()
	w.inbox.finished = before
	delete(w.inbox.aborts, before-1)
	for key, messages := range w.inbox.data {
		if key.round < before {
			for _, m := range messages {
				m.release()
			}
			delete(w.inbox.data, key)
		}
	}
}

func (w *wire) interrupt(cause error) {
	w.endpoint.mu.Lock()
	defer w.endpoint.mu.Unlock()
	w.inbox.interrupted = departure(w.place.member.rank, cause)
	w.inbox.signal()
}

func (w *wire) leave(cause error) {
	h, payload := withCause(header{purpose: forLeft, group: w.place.id, round: w.place.rounds}, cause)
	w.discard(math.MaxUint64)
	w.endpoint.announce(w.place.ranks, h, payload)
}

// failure returns whether the others know that the round cannot succeed, and why it cannot. It needs the mutex.
func (w *wire) failure() (known bool, err error) {
	if err := w.inbox.aborts[w.round]; err != nil {
		return true, err
	}
	if err := w.endpoint.roster.absentee(w); err != nil {
		return errors.Is(err, tensor.Aborted), err // a link may have broken for this member alone
	}
	return false, cmp.Or(w.endpoint.broken, w.inbox.interrupted)
}

// sendChunk sends at most maxPayload bytes, of a stream of the given size.
func (w *wire) sendChunk(to int, chunk []byte, size int) {
	if w.err != nil {
		return
	}
	rank := w.place.ranks[to]
	h := header{purpose: forData, group: w.place.id, round: w.round, value: uint64(size)}
	err := w.endpoint.send(w.ctx, rank, h, chunk)
	if err == nil {
		return
	}
	// If the member has just left, its reason is on the way, and says more.
	grace := time.NewTimer(100 * time.Millisecond)
	defer grace.Stop()
	if w.await(func() bool { return false }, grace.C); w.err == nil {
		w.err = tensor.Errorf(tensor.Unavailable, "member %d cannot send to member %d: %w", w.place.member.rank, rank, err)
	}
}

// await returns when ready, which runs under the mutex, is true, or limit fires, or the round has failed.
func (w *wire) await(ready func() bool, limit <-chan time.Time) {
	for w.err == nil {
		w.endpoint.mu.Lock()
		done := ready()
		if !done {
			w.told, w.err = w.failure()
		}
		w.endpoint.mu.Unlock()
		if done || w.err != nil {
			return
		}
		select {
		case <-w.inbox.changed:
		case <-limit:
			return
		case <-w.stalled.C:
			report, missing := w.survey(w.ctx)
			w.place.warn(w.ctx, missing, report)
		case <-w.ctx.Done():
			w.err = w.ctx.Err()
		}
	}
}

// next waits for a member's next chunk, and takes it if asked.
func (w *wire) next(from int, take bool) (m message) {
	key := sender{w.round, w.place.ranks[from]}
	w.await(func() bool {
		queue := w.inbox.data[key]
		if len(queue) == 0 {
			return false
		}
		if m = queue[0]; take {
			w.inbox.data[key] = slices.Delete(queue, 0, 1)
		}
		return true
	}, nil)
	return m
}

// receiveChunk returns a chunk of exactly the given size, for the caller to release.
func (w *wire) receiveChunk(from, size int) message {
	m := w.next(from, true)
	if w.err == nil && len(m.payload) != size {
		w.err = tensor.Errorf(tensor.DataLoss, "member %d expected %d bytes from member %d, and got %d; the transport must deliver each message whole, once and in order",
			w.place.member.rank, size, w.place.ranks[from], len(m.payload))
	}
	return m
}

// chunks yields the parts of data that go in one message each. Even no data takes one.
func chunks(data []byte) iter.Seq[[]byte] {
	if len(data) == 0 {
		return slices.Values([][]byte{nil})
	}
	return slices.Chunk(data, maxPayload)
}

func (w *wire) send(to int, data []byte) {
	for chunk := range chunks(data) {
		w.sendChunk(to, chunk, len(data))
	}
}

func (w *wire) receive(from int, data []byte) {
	for chunk := range chunks(data) {
		m := w.receiveChunk(from, len(chunk))
		if w.err == nil {
			copy(chunk, m.payload)
		}
		m.release()
	}
}

// incoming returns the size of what a member is sending.
func (w *wire) incoming(from int) int { return w.affordable(from, w.next(from, false).value) }

// affordable fails the round if a member announces more bytes than could be held.
func (w *wire) affordable(from int, size uint64) int {
	if size > uint64(machine.Memory()) {
		w.err = tensor.Errorf(tensor.ResourceExhausted, "member %d sends %d bytes, which is more than this machine's memory", w.place.ranks[from], size)
		return 0
	}
	return int(size)
}

// fit gives a buffer its output, and reports whether the round can go on.
func (w *wire) fit(b *Buffer, size int) bool {
	if w.err == nil {
		w.err = b.fit(size)
	}
	return w.err == nil
}
