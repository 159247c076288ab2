package mpi

import (
	"context"
	"io"
	"slices"
	"time"
	"unsafe"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A reception is a message whose start has come. It waits for its payload, or behind a message of the same rank that does.
type reception struct {
	from     int
	frame    ccl.Frame // has no bytes if the rank has closed
	complete bool
	parts    []*transfer // of the payload and its trailer; nil until the payload has been announced
	trailer  [1]byte
}

// Receive implements [collective.Transport].
func (t *transport) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	if len(buffer) < collective.MaxMessage || t.tag == finalizeTag {
		return -1, 0, invalid.Argument("receiving needs a usable transport, and a buffer of %d bytes", collective.MaxMessage)
	}
	err = t.job.poll(ctx, func() (bool, error) {
		err := t.fetch()
		return t.Ready(), err
	})
	if err != nil {
		return -1, 0, err
	}
	return t.Inbound.Receive(ctx, buffer)
}

// Poll implements [ccl.Poller]. An error shows in Serve.
func (t *transport) Poll(ctx context.Context, _ int, changed chan struct{}) {
	for polls := range spins + naps {
		if err := t.job.locked(t.fetch); err != nil {
			t.Fail(err)
			return
		}
		if len(changed) > 0 || ctx.Err() != nil {
			return
		}
		pause(polls)
	}
}

// Serve receives what no call is polling for, such as the news of another member's failure.
func (t *transport) Serve(ctx context.Context) error {
	if t.tag == finalizeTag {
		return *t.broken.Load()
	}
	ticker := time.NewTicker(sleep)
	defer ticker.Stop()
	for !t.Ready() {
		err := t.job.poll(ctx, func() (bool, error) {
			err := t.fetch()
			return len(t.receptions) == 0, err
		})
		if err != nil {
			return err
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return t.Inbound.Serve(ctx)
}

// fetch takes in what has come, as far as it can without waiting. It needs the job's mutex.
func (t *transport) fetch() error {
	err := t.fetchStart()
	for i := 0; i < len(t.receptions) && err == nil; {
		r := t.receptions[i]
		isNext := !slices.ContainsFunc(t.receptions[:i], func(earlier *reception) bool { return earlier.from == r.from })
		if isNext && !r.complete {
			err = t.fetchPayload(r)
		}
		if isNext && r.complete {
			t.handOver(r)
			t.receptions = slices.Delete(t.receptions, i, i+1)
		} else {
			i++
		}
	}
	return err
}

// fetchStart keeps one receive posted, for all of a small message or the header of a large one.
func (t *transport) fetchStart() error {
	j := t.job
	if t.isClosed {
		return nil
	}
	if t.posted == nil {
		spare := j.spare()
		if err := j.begin(j.lib.irecv, spare, len(spare.data), int(j.lib.anySource), t.tag); err != nil {
			spare.release()
			return err
		}
		t.posted = spare
	}
	done, err := j.finished(t.posted)
	if !done {
		return err
	}
	e, start := j.envelope(), t.posted.data
	j.spares, t.posted = append(j.spares, t.posted), nil
	r := reception{from: e.from, complete: true, trailer: [1]byte{valid}}
	if e.size > 0 {
		r.frame, r.complete = ccl.NewFrame(e.size-1), start[e.size-1] == whole
		copy(r.frame.Bytes, start)
	}
	if r.complete && len(t.receptions) == 0 {
		t.handOver(&r)
	} else {
		t.receptions = append(t.receptions, new(r))
	}
	return nil
}

func (t *transport) fetchPayload(r *reception) error {
	if r.parts == nil {
		e, found, err := t.job.probe(uintptr(r.from), uintptr(t.tag+1))
		if !found {
			return err
		}
		if err := t.startPayload(r, e.size); err != nil {
			return err
		}
	}
	for len(r.parts) > 0 {
		done, err := t.job.finished(r.parts[0])
		if !done {
			return err
		}
		r.parts[0].release()
		r.parts = r.parts[1:]
	}
	r.complete = true
	return nil
}

func (t *transport) startPayload(r *reception, size int) error {
	header := r.frame
	defer header.Release()
	r.frame = ccl.NewFrame(len(header.Bytes) + size)
	copy(r.frame.Bytes, header.Bytes)
	for _, data := range [][]byte{r.frame.Bytes[len(header.Bytes):], r.trailer[:]} {
		part, err := t.job.beginWith(t.job.lib.irecv, data, r.from, t.tag+1)
		if err != nil {
			return err
		}
		r.parts = append(r.parts, part)
	}
	return nil
}

func (t *transport) handOver(r *reception) {
	switch {
	case r.frame.Bytes == nil:
		t.Lose(r.from, io.EOF)
	case r.trailer[0] == valid:
		t.Deliver(r.from, r.frame)
	default:
		r.frame.Release()
	}
}

// stopReceiving takes back the posted receive, and reports whether MPI is done with that. It needs the job's mutex.
func (t *transport) stopReceiving() (bool, error) {
	j, wasClosed := t.job, t.isClosed
	t.isClosed = true
	if t.posted == nil {
		return true, nil
	}
	if !wasClosed {
		if err := j.lib.call(j.lib.cancel, uintptr(unsafe.Pointer(&t.posted.request))); err != nil {
			return false, err
		}
	}
	done, err := j.finished(t.posted)
	if done {
		t.posted.release()
		t.posted = nil
	}
	return done, err
}
