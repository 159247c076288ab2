package mpi

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/lockstep/lockstep/internal/ccl"
)

// A transfer is memory that MPI holds between calls. It is pinned, and MPI's alone, from its start until it is finished.
type transfer struct {
	request request
	data    []byte
	frame   ccl.Frame // holds the data, if that is a copy of the transfer's own
	pinner  runtime.Pinner
}

var transfers = sync.Pool{New: func() any { return new(transfer) }}

func newTransfer(data []byte) *transfer {
	t := transfers.Get().(*transfer)
	t.data = data
	if len(data) > 0 {
		t.pinner.Pin(&data[0])
	}
	return t
}

// release is for a transfer that is finished, or was never started.
func (t *transfer) release() {
	t.pinner.Unpin()
	t.frame.Release()
	t.data, t.frame = nil, ccl.Frame{}
	transfers.Put(t)
}

// abandoned keeps what MPI may still use. It grows only when a job is failing.
var abandoned sync.Map

// finished needs the mutex.
func (j *Job) finished(t *transfer) (bool, error) {
	err := j.lib.call(j.lib.test, uintptr(unsafe.Pointer(&t.request)), uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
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
				t.release()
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
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	copied := ccl.NewFrame(size)
	data := copied.Bytes[:0]
	for _, part := range parts {
		data = append(data, part...)
	}
	t, err := j.startSend(data, to, tag)
	if err == nil {
		t.frame = copied
		j.sends = append(j.sends, t)
	}
	return err
}

// startSend needs the mutex.
func (j *Job) startSend(data []byte, to, tag int) (*transfer, error) {
	return j.startTransfer(j.lib.isend, data, to, tag)
}

// startReceive needs the mutex.
func (j *Job) startReceive(data []byte, from, tag int) (*transfer, error) {
	return j.startTransfer(j.lib.irecv, data, from, tag)
}

func (j *Job) startTransfer(function uintptr, data []byte, rank, tag int) (*transfer, error) {
	t := newTransfer(data)
	err := j.lib.call(function, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), j.lib.bytes, uintptr(rank), uintptr(tag), j.lib.world,
		uintptr(unsafe.Pointer(&t.request)))
	if err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

// An envelope describes a message that is waiting to be received.
type envelope struct{ from, tag, size int }

// probe looks for the next message of a source and a tag. It needs the mutex.
func (j *Job) probe(source, tag uintptr) (e envelope, found bool, _ error) {
	l := j.lib
	err := l.call(l.iprobe, source, tag, l.world, uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
	if err != nil || j.number == 0 {
		return e, false, err
	}
	err = l.call(l.getCount, uintptr(unsafe.Pointer(&j.status)), l.bytes, uintptr(unsafe.Pointer(&j.number)))
	return envelope{int(j.status[l.sourceAt]), int(j.status[l.tagAt]), int(j.number)}, err == nil, err
}
