package mpi

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"
	"unsafe"
)

// A transfer is memory that MPI holds between calls. It is pinned, and MPI's alone, from its start until it is finished.
type transfer struct {
	request request
	data    []byte
	pinner  runtime.Pinner
}

func newTransfer(data []byte) *transfer {
	t := &transfer{data: data}
	if len(data) > 0 {
		t.pinner.Pin(&data[0])
	}
	return t
}

// release is for a transfer that is finished, or was never started.
func (t *transfer) release() { t.pinner.Unpin() }

// spare returns a transfer with room for a small message. It stays pinned when it goes back to the job, since pinning costs
// as much as sending. It needs the mutex.
func (j *Job) spare() *transfer {
	if len(j.spares) == 0 {
		return newTransfer(make([]byte, maxCopied+1))
	}
	t := j.spares[len(j.spares)-1]
	j.spares = j.spares[:len(j.spares)-1]
	return t
}

// abandoned keeps what MPI may still use. It grows only when a job is failing.
var abandoned sync.Map

// finished needs the mutex.
func (j *Job) finished(t *transfer) (bool, error) {
	err := j.call(j.lib.test, uintptr(unsafe.Pointer(&t.request)), uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
	return err == nil && j.number != 0, err
}

// MPI can only be polled. That goes from spinning, while a collective is under way, to naps and then to sleep.
const (
	spins         = 2000
	spinsPerYield = 32
	naps          = 2000
	sleep         = time.Millisecond
)

// pause waits a little before the next poll, and the longer the more have been in vain.
func pause(polls int) {
	switch {
	case polls > spins+naps:
		time.Sleep(sleep)
	case polls > spins:
		runtime.Gosched()
		nap()
	case polls%spinsPerYield == spinsPerYield-1:
		runtime.Gosched()
	}
}

// poll calls done with the mutex until it is true, and moves the sends along.
func (j *Job) poll(ctx context.Context, done func() (bool, error)) error {
	for polls := 0; ; polls++ {
		ok, err := j.try(done)
		if ok || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		pause(polls)
	}
}

func (j *Job) try(done func() (bool, error)) (ok bool, _ error) {
	err := j.locked(func() (err error) {
		j.sends = slices.DeleteFunc(j.sends, func(t *transfer) bool {
			sent, testErr := j.finished(t)
			err = cmp.Or(err, testErr)
			if sent {
				j.spares = append(j.spares, t)
			}
			return sent
		})
		if err == nil {
			ok, err = done()
		}
		return err
	})
	return ok, err
}

// locked runs calls into MPI, unless that has ended.
func (j *Job) locked(calls func() error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ended {
		return errEnded
	}
	return calls()
}

// await polls a transfer that has been started.
func (j *Job) await(ctx context.Context, t *transfer) error {
	err := j.poll(ctx, func() (bool, error) { return j.finished(t) })
	if err != nil {
		abandoned.Store(t, true)
	}
	return err
}

// post starts a send of a copy of the parts, and leaves the rest to later polls. It needs the mutex.
func (j *Job) post(to, tag int, parts ...[]byte) error {
	t := j.spare()
	data := t.data[:0]
	for _, part := range parts {
		data = append(data, part...)
	}
	err := j.begin(j.lib.isend, t, len(data), to, tag)
	if err != nil {
		j.spares = append(j.spares, t)
		return err
	}
	j.sends = append(j.sends, t)
	return nil
}

// beginWith is begin for memory that is not pinned yet.
func (j *Job) beginWith(function uintptr, data []byte, rank, tag int) (*transfer, error) {
	t := newTransfer(data)
	if err := j.begin(function, t, len(data), rank, tag); err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

// begin starts a send or a receive of a transfer's first bytes. It needs the mutex.
func (j *Job) begin(function uintptr, t *transfer, size, rank, tag int) error {
	return j.call(function, uintptr(unsafe.Pointer(unsafe.SliceData(t.data))), uintptr(size), j.lib.bytes, uintptr(rank), uintptr(tag), j.lib.world,
		uintptr(unsafe.Pointer(&t.request)))
}

// An envelope describes a message that has come.
type envelope struct{ from, tag, size int }

// probe looks for the next message of a source and a tag. It needs the mutex.
func (j *Job) probe(source, tag uintptr) (e envelope, found bool, _ error) {
	err := j.call(j.lib.iprobe, source, tag, j.lib.world, uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
	return j.envelope(), err == nil && j.number != 0, err
}

// envelope reads the status of the latest call. It needs the mutex.
func (j *Job) envelope() envelope {
	return envelope{int(j.status[j.lib.sourceAt]), int(j.status[j.lib.tagAt]), int(j.status[j.lib.bytesAt])}
}

// call is the library's without an allocation, for pointers into the heap that the job or a transfer keeps alive. It needs
// the mutex.
func (j *Job) call(function uintptr, args ...uintptr) error {
	return j.lib.call(function, append(j.args[:0], args...)...)
}
