package mpi

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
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
// waits polls MPI, and receives for all.
type transport struct {
	*ccl.Inbound
	job *Job
	tag int

	// A large send holds its rank's lock, so that its three messages stay together. It is taken before the job's mutex.
	sendLocks []*semaphore.Weighted
	broken    atomic.Pointer[error] // why no send can succeed

	// The job's mutex guards these.
	posted     *transfer    // or nil
	receptions []*reception // oldest first
	isClosed   bool
}

// Transport returns a new transport among all ranks. Each rank's nth goes with the others' nth.
func (j *Job) Transport() collective.Transport {
	j.mu.Lock()
	defer j.mu.Unlock()
	t := &transport{Inbound: ccl.NewInbound(), job: j, sendLocks: make([]*semaphore.Weighted, j.size)}
	for rank := range t.sendLocks {
		t.sendLocks[rank] = semaphore.NewWeighted(1)
	}
	j.transports++
	if j.transports <= maxTransports {
		t.tag = 2*j.transports - 1
		j.open = append(j.open, t)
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
	switch {
	case size <= maxCopied:
		return t.post(ctx, to, header, payload, whole)
	case len(header) > maxCopied:
		return t.sendLarge(ctx, to, nil, slices.Concat(header, payload))
	}
	return t.sendLarge(ctx, to, header, payload)
}

// post sends a copy, once there is room for another.
func (t *transport) post(ctx context.Context, to int, header, payload []byte, marker byte) error {
	return t.job.poll(ctx, func() (bool, error) {
		if len(t.job.sends) >= maxSends {
			return false, t.fetch()
		}
		return true, t.job.post(to, t.tag, header, payload, []byte{marker})
	})
}

func (t *transport) sendLarge(ctx context.Context, to int, header, payload []byte) error {
	if err := t.sendLocks[to].Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.sendLocks[to].Release(1)
	if err := t.post(ctx, to, header, nil, continued); err != nil {
		return err
	}
	j := t.job
	var body *transfer
	err := j.locked(func() (err error) {
		body, err = j.beginWith(j.lib.isend, payload, to, t.tag+1)
		return err
	})
	if err != nil {
		t.fail(err) // the receiver would take the next payload for this one
		return err
	}
	trailer := []byte{valid}
	err = t.awaitSend(ctx, body)
	if err != nil {
		abandoned.Store(body, true)
		memory.KeepMapped() // MPI may yet read the payload, which a device is free to unmap
		trailer[0] = void
	}
	return errors.Join(err, j.locked(func() error { return j.post(to, t.tag+1, trailer) }))
}

// awaitSend receives meanwhile, since the other rank may be sending too. It goes on a little after the end of ctx, since MPI
// cannot take a transfer back.
func (t *transport) awaitSend(ctx context.Context, body *transfer) error {
	sent := func() (bool, error) {
		if err := t.fetch(); err != nil {
			return false, err
		}
		return t.job.finished(body)
	}
	err := t.job.poll(ctx, sent)
	if err != nil && ctx.Err() != nil {
		extended, cancel := context.WithTimeout(context.Background(), lingering)
		defer cancel()
		if t.job.poll(extended, sent) == nil {
			err = nil
		}
	}
	if err == nil {
		body.release()
	}
	return err
}

// Close lingers for the transfers, which some MPIs move only while they are called. Finalize sees to any that remain.
func (t *transport) Close() (err error) {
	closed := tensor.Errorf(tensor.FailedPrecondition, "the transport is closed")
	was, j := t.broken.Swap(&closed), t.job
	if t.tag == finalizeTag || was != nil && errors.Is(*was, tensor.FailedPrecondition) {
		return nil
	}
	for rank := 0; rank < j.size && err == nil; rank++ {
		if rank != j.rank {
			err = j.locked(func() error { return j.post(rank, t.tag) })
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), lingering)
	defer cancel()
	_ = j.poll(ctx, func() (bool, error) { // the other ranks may be closing too, and need their sends taken
		err := t.fetch()
		return len(j.sends) == 0 && len(t.receptions) == 0, err
	})
	_ = j.poll(ctx, t.retire)
	return err
}

// retire stops receiving, and reports whether MPI is done with the posted receive. It needs the job's mutex.
func (t *transport) retire() (bool, error) {
	done, err := t.stopReceiving()
	if len(t.receptions) > 0 {
		abandoned.Store(t, true)
	}
	if done {
		t.job.open = slices.DeleteFunc(t.job.open, func(other *transport) bool { return other == t })
	}
	return done, err
}

// raiseEagerLimit has Open MPI send a few thousand bytes through shared memory at once, unless the user has chosen. From its
// default of 4 KiB, a message costs a round trip and a system call.
func raiseEagerLimit() {
	const name = "OMPI_MCA_btl_vader_eager_limit"
	if os.Getenv(name) == "" && os.Getenv("OMPI_MCA_btl_sm_eager_limit") == "" {
		_ = os.Setenv(name, "16384") // the name is valid
	}
}
