package stream

import (
	"sync/atomic"
	"unsafe"

	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// A Store owns futures.
type Store[Buffer any] struct{ devices []Device[Buffer] }

// A Future is a buffer on each device, which may not have been computed yet. It is embedded in its owner's type of
// buffer, to whose methods it adds none.
//
// Each device frees its part as soon as it can, however far the others lag. Yet queuing a task costs one atomic
// operation for each future, not for each part: the caller counts uses up, and each device counts its part's balance
// down from 0 as it finishes them. Freeing adds the uses to each balance. Whoever brings one back to 0 frees the part.
type Future[Buffer any] struct {
	owned.Tag[Store[Buffer]]
	parts parts[Buffer]
	uses  atomic.Int64 // by tasks, as an operand or as their result
}

type part[Buffer any] struct {
	buffer  Buffer // written by the task that makes it, and read only after that on its lane or after a wait
	balance atomic.Int64
	state   state
}

type state uint8

const (
	missing state = iota // until its task has run, and for good if that failed
	made
	literal // the buffer is not the device's, and serves one task
)

// parts points to a future's part on the first device. The others follow at every stride-th place of its block. So
// those of one device lie together, and the devices do not write to each other's cache lines. A slice would make each
// task a cache line longer.
type parts[Buffer any] struct{ first *part[Buffer] }

const stride = 16

// on takes the index of one of the store's devices.
func (p parts[Buffer]) on(device int) *part[Buffer] {
	return (*part[Buffer])(unsafe.Add(unsafe.Pointer(p.first), uintptr(device)*stride*unsafe.Sizeof(*p.first)))
}

// newParts allocates a block for stride futures at a time.
func (q *Stream[Call, Buffer]) newParts() parts[Buffer] {
	if len(q.spare) == 0 {
		q.spare = make([]part[Buffer], len(q.errs)*stride)[:stride]
	}
	p := parts[Buffer]{&q.spare[0]}
	q.spare = q.spare[1:]
	return p
}

// Init makes f a new future of the stream's set.
func (q *Stream[Call, Buffer]) Init(f *Future[Buffer]) {
	owned.Claim(&f.Tag, &q.set.Store)
	f.parts = q.newParts()
}

// Literal returns an operand for one task, which on each device is what each returns, and is never freed.
func (q *Stream[Call, Buffer]) Literal(each func(device int) Buffer) *Future[Buffer] {
	f := &Future[Buffer]{parts: q.newParts()}
	for device := range q.errs {
		p := f.parts.on(device)
		p.buffer, p.state = each(device), literal
	}
	return f
}

// Fill gives a new future a part that was computed outside the stream.
func (s *Store[Buffer]) Fill(f *Future[Buffer], device int, b Buffer) {
	p := f.parts.on(device)
	p.buffer, p.state = b, made
}

// Part returns a future's buffer on a device. The task that makes it must have finished.
func (s *Store[Buffer]) Part(f *Future[Buffer], device int) (Buffer, error) {
	return f.parts.on(device).value()
}

var errMissing = tensor.Errorf(tensor.FailedPrecondition, "the buffer has no value, since the call that made it failed")

func (p *part[Buffer]) value() (Buffer, error) {
	if p.state == missing {
		return p.buffer, errMissing
	}
	return p.buffer, nil
}

// Free gives up a future, unless that has been done. Tasks that use it may still be queued.
func Free[Buffer any](f *Future[Buffer]) {
	store := owned.Free(&f.Tag)
	if store == nil {
		return
	}
	uses := f.uses.Load()
	for device := range store.devices {
		store.settle(f.parts, device, uses)
	}
}

// settle adds to the balance of a part.
func (s *Store[Buffer]) settle(parts parts[Buffer], device int, uses int64) {
	p := parts.on(device)
	if p.balance.Add(uses) == 0 && p.state == made {
		s.devices[device].Free(p.buffer)
		p.drop()
	}
}

// drop lets go of the buffer, since the part's neighbours may live long.
func (p *part[Buffer]) drop() {
	var none Buffer
	p.buffer, p.state = none, missing
}
