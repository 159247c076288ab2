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

// poll calls done with the mutex until it is true, and moves the sends along. A signal on wake makes it spin again.
func (j *Job) poll(ctx context.Context, wake chan struct{}, done func() (bool, error)) error {
	for idle := 0; ; idle++ {
		if ok, err := j.try(done); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-wake:
			idle = 0
		default:
		}
		runtime.Gosched()
		if idle > spins+naps {
			select {
			case <-time.After(time.Millisecond):
			case <-wake:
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
		err = cmp.Or(err, testErr)
		return sent && testErr == nil
	})
	if err != nil {
		return false, err
	}
	return done()
}

// post starts a send of data, which it takes over, and leaves the rest to later polls.
func (j *Job) post(to, tag int, data []byte) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ended {
		return errEnded
	}
	message := &transfer{data: data}
	if err := j.startSend(message, to, tag); err != nil {
		message.pinner.Unpin()
		return err
	}
	j.sends = append(j.sends, message)
	return nil
}

// startSend needs the mutex.
func (j *Job) startSend(t *transfer, to, tag int) error {
	t.pin()
	return j.lib.call(j.lib.isend, uintptr(unsafe.Pointer(unsafe.SliceData(t.data))), uintptr(len(t.data)), j.lib.bytes, uintptr(to), uintptr(tag), j.lib.world,
		uintptr(unsafe.Pointer(&t.request)))
}

// receive takes the next message of a source and a tag.
func (j *Job) receive(ctx context.Context, source, tag uintptr, buffer []byte, wake chan struct{}) (from, foundTag, size int, err error) {
	l, t := j.lib, (*transfer)(nil)
	err = j.poll(ctx, wake, func() (bool, error) {
		err := l.call(l.iprobe, source, tag, l.world, uintptr(unsafe.Pointer(&j.number)), uintptr(unsafe.Pointer(&j.status)))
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
	return from, foundTag, size, j.awaitLingering(ctx, t, err)
}

// awaitLingering is await with a little longer after the end of ctx, since MPI cannot take a transfer back.
func (j *Job) awaitLingering(ctx context.Context, t *transfer, err error) error {
	if err == nil {
		var done bool
		done, err = j.try(func() (bool, error) { return j.finished(t) })
		if done && err == nil {
			return nil
		}
	}
	extended, cancel := lingerAfter(ctx)
	defer cancel()
	return j.await(extended, t, err)
}

func lingerAfter(ctx context.Context) (context.Context, context.CancelFunc) {
	extended, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(lingering, cancel) })
	return extended, func() {
		stop()
		cancel()
	}
}
