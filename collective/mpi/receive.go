package mpi

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A reception is a message that has begun to come in.
type reception struct {
	from    int
	frame   ccl.Frame
	stage   stage
	parts   [2]*transfer // under way, in the order in which they are waited for
	trailer [1]byte
}

type stage uint8

const (
	receivingStart stage = iota // all of a small message, or the header of a large one
	expectingPayload
	receivingPayload // and its trailer
	received
)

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

// Poll implements [ccl.Poller]. An error will show in Serve.
func (t *transport) Poll(ctx context.Context, _ int, changed chan struct{}) {
	for polls := 0; polls < spins+naps && len(changed) == 0 && ctx.Err() == nil; polls++ {
		if _, err := t.job.try(func() (bool, error) { return true, t.fetch() }); err != nil {
			t.Fail(err)
			return
		}
		if len(changed) == 0 {
			pause(polls)
		}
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
	e, found, err := t.job.probe(t.job.lib.anySource, uintptr(t.tag))
	if found {
		r := &reception{from: e.from, frame: ccl.NewFrame(e.size)}
		r.parts[0], err = t.job.startReceive(r.frame.Bytes, e.from, t.tag)
		t.receptions = append(t.receptions, r)
	}
	for i := 0; i < len(t.receptions) && err == nil; {
		r := t.receptions[i]
		if !slices.ContainsFunc(t.receptions[:i], func(earlier *reception) bool { return earlier.from == r.from }) {
			err = t.advance(r)
		}
		if r.stage == received {
			t.receptions = slices.Delete(t.receptions, i, i+1)
		} else {
			i++
		}
	}
	return err
}

// advance takes the oldest reception from a rank through the stages that need no waiting.
func (t *transport) advance(r *reception) error {
	for r.stage != received {
		proceed := t.finishParts
		if r.stage == expectingPayload {
			proceed = t.startPayload
		}
		done, err := proceed(r)
		if !done {
			return err
		}
		t.conclude(r)
	}
	return nil
}

func (t *transport) finishParts(r *reception) (bool, error) {
	for i, part := range r.parts {
		if part == nil {
			continue
		}
		done, err := t.job.finished(part)
		if !done {
			return false, err
		}
		part.release()
		r.parts[i] = nil
	}
	return true, nil
}

func (t *transport) startPayload(r *reception) (bool, error) {
	e, found, err := t.job.probe(uintptr(r.from), uintptr(t.tag+1))
	if !found {
		return false, err
	}
	header := r.frame
	defer header.Release()
	r.frame = ccl.NewFrame(len(header.Bytes) + e.size)
	payload := r.frame.Bytes[copy(r.frame.Bytes, header.Bytes):]
	r.parts[0], err = t.job.startReceive(payload, r.from, t.tag+1)
	if err == nil {
		r.parts[1], err = t.job.startReceive(r.trailer[:], r.from, t.tag+1)
	}
	return err == nil, err
}

// conclude ends a stage.
func (t *transport) conclude(r *reception) {
	last := len(r.frame.Bytes) - 1
	switch {
	case r.stage == expectingPayload:
		r.stage = receivingPayload
		return
	case r.stage == receivingPayload && r.trailer[0] == void:
		r.frame.Release()
	case r.stage == receivingPayload:
		t.Deliver(r.from, r.frame)
	case last < 0:
		t.Lose(r.from, io.EOF)
	case r.frame.Bytes[last] == continued:
		r.frame.Bytes, r.stage = r.frame.Bytes[:last], expectingPayload
		return
	default:
		r.frame.Bytes = r.frame.Bytes[:last]
		t.Deliver(r.from, r.frame)
	}
	r.stage = received
}
