package mpi

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

const (
	finalizeTag   = 0
	maxTransports = 32767 / 2 // from the least number of tags that every MPI allows
	maxSends      = 256       // in flight
	maxCopied     = 32 << 10
)

// lingering is how long a transfer may go on after its caller has stopped waiting for it.
var lingering = 5 * time.Second

// A message that is small goes as a copy, followed by the byte whole. Of a larger one the header goes so, followed by
// continued. The payload then goes under the next tag, straight from the caller's memory, and after it one byte: valid,
// or void if the caller had that memory back before MPI was done with it.
const (
	whole, continued = 0, 1
	void, valid      = 0, 1
)

// A transport has two tags of its own. An empty message says that its sender has closed. It has no goroutine: whoever
// sends or receives polls MPI.
type transport struct {
	job  *Job
	tag  int
	wake chan struct{} // tells a Receive that has begun to sleep to spin again

	// A large send holds its rank's lock, so that its three messages stay together. It is taken before the job's mutex.
	sendLocks []*semaphore.Weighted
	broken    atomic.Pointer[error] // why no send can succeed
}

// Transport returns a new transport among all ranks. Each rank's nth goes with the others' nth.
func (j *Job) Transport() collective.Transport {
	j.mu.Lock()
	defer j.mu.Unlock()
	t := &transport{job: j, wake: make(chan struct{}, 1), sendLocks: make([]*semaphore.Weighted, j.size)}
	for rank := range t.sendLocks {
		t.sendLocks[rank] = semaphore.NewWeighted(1)
	}
	j.transports++
	if j.transports <= maxTransports {
		t.tag = 2*j.transports - 1
	} else {
		t.fail(tensor.Errorf(tensor.ResourceExhausted, "a job can have %d transports; keep one open instead", maxTransports))
	}
	if j.native {
		return nativeTransport{t}
	}
	return t
}

func (t *transport) Rank() int { return t.job.rank }
func (t *transport) Size() int { return t.job.size }

func (t *transport) fail(err error) { t.broken.CompareAndSwap(nil, &err) }

func (t *transport) Send(ctx context.Context, to int, header, payload []byte) error {
	size, j := len(header)+len(payload), t.job
	if to < 0 || to >= j.size || size == 0 || size > collective.MaxMessage {
		return invalid.Argument("cannot send %d bytes to rank %d of %d", size, to, j.size)
	}
	if err := t.broken.Load(); err != nil {
		return *err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := j.poll(ctx, nil, func() (bool, error) { return len(j.sends) < maxSends, nil }); err != nil {
		return err
	}
	select {
	case t.wake <- struct{}{}: // an answer is likely
	default:
	}
	switch {
	case size <= maxCopied:
		return j.post(to, t.tag, slices.Concat(header, payload, []byte{whole}))
	case len(header) > maxCopied:
		return t.sendLarge(ctx, to, nil, slices.Concat(header, payload))
	}
	return t.sendLarge(ctx, to, header, payload)
}

func (t *transport) sendLarge(ctx context.Context, to int, header, payload []byte) error {
	if err := t.sendLocks[to].Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.sendLocks[to].Release(1)
	j, body := t.job, &transfer{data: payload}
	if err := j.post(to, t.tag, slices.Concat(header, []byte{continued})); err != nil {
		return err
	}
	_, err := j.try(func() (bool, error) { return true, j.startSend(body, to, t.tag+1) })
	if err := j.awaitLingering(ctx, body, err); err != nil {
		memory.KeepMapped() // MPI may yet read the payload, which a device is free to unmap
		return errors.Join(err, j.post(to, t.tag+1, []byte{void}))
	}
	return j.post(to, t.tag+1, []byte{valid})
}

func (t *transport) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	if len(buffer) < collective.MaxMessage || t.tag == finalizeTag {
		return -1, 0, invalid.Argument("receiving needs a usable transport, and a buffer of %d bytes", collective.MaxMessage)
	}
	for trailer := []byte{void}; trailer[0] == void; {
		from, _, size, err = t.job.receive(ctx, t.job.lib.anySource, uintptr(t.tag), buffer[:maxCopied+1], t.wake)
		size--
		switch {
		case err != nil:
			return -1, 0, err
		case size < 0:
			return from, 0, io.EOF
		case buffer[size] == whole:
			return from, size, nil
		}
		extended, cancel := lingerAfter(ctx)
		_, _, rest, err := t.job.receive(extended, uintptr(from), uintptr(t.tag+1), buffer[size:collective.MaxMessage], nil)
		size += rest
		if err == nil {
			_, _, _, err = t.job.receive(extended, uintptr(from), uintptr(t.tag+1), trailer, nil)
		}
		cancel()
		if err != nil {
			return -1, 0, err
		}
	}
	return from, size, nil
}

// Close lingers for the sends, which some MPIs move only while they are called. Finalize sees to any that remain.
func (t *transport) Close() (err error) {
	closed := tensor.Errorf(tensor.FailedPrecondition, "the transport is closed")
	was := t.broken.Swap(&closed)
	if t.tag == finalizeTag || was != nil && errors.Is(*was, tensor.FailedPrecondition) {
		return nil
	}
	for rank := 0; rank < t.job.size && err == nil; rank++ {
		if rank != t.job.rank {
			err = t.job.post(rank, t.tag, nil)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), lingering)
	defer cancel()
	_ = t.job.poll(ctx, nil, func() (bool, error) { return len(t.job.sends) == 0, nil })
	return err
}
