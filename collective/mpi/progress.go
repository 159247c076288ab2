package mpi

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/lockstep/lockstep/collective"
)

// A transfer is memory that MPI holds between calls.
type transfer struct {
	request request
	data    []byte
	pinner  runtime.Pinner
}

func (t *transfer) pin() {
	t.pinner.Pin(t)
	if len(t.data) > 0 {
		t.pinner.Pin(&t.data[0])
	}
}

// abandoned keeps what MPI may still write to. It grows only when a job is failing.
var abandoned sync.Map

// finished needs the mutex.
func (j *Job) finished(t *transfer) (bool, error) {
	err := j.lib.call(j.lib.test, uintptr(unsafe.Pointer(&t.request)), uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
	if err == nil && j.number != 0 {
		t.pinner.Unpin()
	}
	return j.number != 0, err
}

// await polls a transfer that has been started, unless that failed.
func (j *Job) await(ctx context.Context, t *transfer, err error) error {
	if err == nil {
		err = j.poll(ctx, nil, func() (bool, error) { return j.finished(t) })
	}
	if err != nil {
		abandoned.Store(t, true)
	}
	return err
}

// MPI can only be polled. That goes from spinning, while a collective is under way, to naps and then to sleep.
const (
	spins = 1000
	naps  = 2000
)

// poll calls done with the mutex until it is true, and moves the sends along. A stir makes it spin again.
func (j *Job) poll(ctx context.Context, stir chan struct{}, done func() (bool, error)) error {
	for idle := 0; ; idle++ {
		if ok, err := j.try(done); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-stir:
			idle = 0
		default:
		}
		if runtime.Gosched(); idle > spins+naps {
			select {
			case <-time.After(time.Millisecond):
			case <-stir:
				idle = 0
			}
		} else if idle > spins {
			nap()
		}
	}
}

func (j *Job) try(done func() (bool, error)) (bool, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ended {
		return false, errEnded
	}
	var err error
	j.sends = slices.DeleteFunc(j.sends, func(t *transfer) bool {
		sent, testErr := j.finished(t)
		if err = cmp.Or(err, testErr); sent && testErr == nil && cap(t.data) == collective.MaxMessage {
			largeSends.Put(t)
		}
		return sent && testErr == nil
	})
	if err != nil {
		return false, err
	}
	return done()
}

var largeSends = sync.Pool{New: func() any { return &transfer{data: make([]byte, collective.MaxMessage)} }}

// receive takes the next message of a tag. Once one has begun to arrive, the end of ctx gives it a little longer.
func (j *Job) receive(ctx context.Context, tag uintptr, buffer []byte, stir chan struct{}) (from, foundTag, size int, err error) {
	l, t := j.lib, (*transfer)(nil)
	err = j.poll(ctx, stir, func() (bool, error) {
		err := l.call(l.iprobe, l.anySource, tag, l.world, uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
		if err != nil || j.number == 0 {
			return false, err
		}
		from, foundTag = int(j.status[l.sourceAt]), int(j.status[l.tagAt])
		if err := l.call(l.getCount, uintptr(unsafe.Pointer(&j.status)), l.bytes, uintptr(unsafe.Pointer(&j.number))); err != nil {
			return false, err
		}
		size, t = int(j.number), &transfer{data: buffer}
		t.pin()
		return true, l.call(l.irecv, uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), l.bytes, uintptr(from), uintptr(foundTag), l.world,
			uintptr(unsafe.Pointer(&t.request)))
	})
	if t == nil {
		return -1, 0, 0, err
	}
	if err == nil {
		var done bool
		if done, err = j.try(func() (bool, error) { return j.finished(t) }); done && err == nil {
			return from, foundTag, size, nil
		}
	}
	patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lingering, cancel) })()
	if err := j.await(patient, t, err); err != nil {
		return -1, 0, 0, err
	}
	return from, foundTag, size, nil
}
