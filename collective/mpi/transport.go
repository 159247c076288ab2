package mpi

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

const (
	farewellTag = 0
	maxTag      = 32767 // the least that every MPI allows
	maxSends    = 256   // in flight
	lingering   = 5 * time.Second
)

// A transport has a tag of its own. An empty message says that its sender has closed.
type transport struct {
	job    *Job
	tag    int
	stir   chan struct{}
	broken atomic.Pointer[error]
}

// Transport returns a new transport among all ranks. Each rank's nth goes with the others' nth.
func (j *Job) Transport() collective.Transport {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.transports++
	t := &transport{job: j, tag: j.transports, stir: make(chan struct{}, 1)}
	if t.tag > maxTag {
		t.fail(tensor.Errorf(tensor.ResourceExhausted, "a job can have %d transports; keep one open instead", maxTag))
	}
	if j.native {
		return nativeTransport{t}
	}
	return t
}

func (t *transport) Rank() int { return t.job.rank }
func (t *transport) Size() int { return t.job.size }

func (t *transport) fail(err error) { t.broken.CompareAndSwap(nil, &err) }

// Send copies the message, since MPI cannot take a send back when ctx ends.
func (t *transport) Send(ctx context.Context, to int, header, payload []byte) error {
	if size := len(header) + len(payload); to < 0 || to >= t.job.size || size == 0 || size > collective.MaxMessage {
		return tensor.Errorf(tensor.InvalidArgument, "cannot send %d bytes to rank %d of %d", size, to, t.job.size)
	}
	if err := t.broken.Load(); err != nil {
		return *err
	}
	if err := cmp.Or(ctx.Err(), t.job.poll(ctx, nil, func() (bool, error) { return len(t.job.sends) < maxSends, nil })); err != nil {
		return err
	}
	select {
	case t.stir <- struct{}{}: // an answer is likely
	default:
	}
	return t.post(to, header, payload)
}

func (t *transport) post(to int, header, payload []byte) error {
	message := &transfer{}
	if len(payload) > collective.MaxMessage/8 {
		message = largeSends.Get().(*transfer)
	}
	message.data = append(append(message.data[:0], header...), payload...)
	j, l := t.job, t.job.lib
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ended {
		return errEnded
	}
	message.pin()
	err := l.call(l.isend, uintptr(unsafe.Pointer(unsafe.SliceData(message.data))), uintptr(len(message.data)), l.bytes, uintptr(to), uintptr(t.tag), l.world,
		uintptr(unsafe.Pointer(&message.request)))
	if err != nil {
		message.pinner.Unpin()
		return err
	}
	j.sends = append(j.sends, message)
	return nil
}

func (t *transport) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	if len(buffer) < collective.MaxMessage || t.tag > maxTag {
		return -1, 0, tensor.Errorf(tensor.InvalidArgument, "receiving needs a usable transport, and a buffer of %d bytes", collective.MaxMessage)
	}
	from, _, size, err = t.job.receive(ctx, uintptr(t.tag), buffer[:collective.MaxMessage], t.stir)
	if err == nil && size == 0 {
		err = io.EOF
	}
	return from, size, err
}

// Close lingers for the sends, which some MPIs move only while they are called. Finalize sees to any that remain.
func (t *transport) Close() (err error) {
	closed := tensor.Errorf(tensor.FailedPrecondition, "the transport is closed")
	if was := t.broken.Swap(&closed); t.tag > maxTag || was != nil && errors.Is(*was, tensor.FailedPrecondition) {
		return nil
	}
	for rank := 0; rank < t.job.size && err == nil; rank++ {
		if rank != t.job.rank {
			err = t.post(rank, nil, nil)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), lingering)
	defer cancel()
	_ = t.job.poll(ctx, nil, func() (bool, error) { return len(t.job.sends) == 0, nil })
	return err
}

type nativeTransport struct{ *transport }

// Reduces implements [collective.AllReducer]. MPI's minimum and maximum do not let NaN win.
func (t nativeTransport) Reduces(dtype tensor.DType, reduction collective.Reduction) bool {
	return t.job.lib.types[dtype] != 0 && t.job.lib.reductions[reduction] != 0
}

// maxCount keeps a count well within MPI's 32 bits, and bounds the copy that MPI works on.
const maxCount = 1 << 24

// AllReduce implements [collective.AllReducer]. MPI matches collectives by their order alone, so the ranks first see
// that they are in the same one, and a rank that has left one unfinished can make no more.
func (t nativeTransport) AllReduce(ctx context.Context, key uint64, dst, src []byte, dtype tensor.DType, reduction collective.Reduction) error {
	own := int64(key >> 24)
	sum := []int64{own}
	err := t.allReduce(ctx, memory.Bytes(sum), memory.Bytes(sum), tensor.Int64, collective.Sum)
	if err == nil && sum[0] != own*int64(t.job.size) {
		err = tensor.Errorf(tensor.InvalidArgument, "the ranks began MPI's own all-reduces in different orders; do not overlap them")
	}
	for start := 0; start < len(src) && err == nil; start += maxCount * dtype.Size() {
		stop := min(start+maxCount*dtype.Size(), len(src))
		err = t.allReduce(ctx, dst[start:stop], src[start:stop], dtype, reduction)
	}
	if err != nil {
		t.fail(tensor.Errorf(tensor.Unavailable, "an all-reduce of MPI's own was left unfinished (%s), so the job cannot go on", err.Error()))
	}
	return err
}

var reductionBuffers = sync.Pool{New: func() any { return &transfer{} }}

func (t nativeTransport) allReduce(ctx context.Context, dst, src []byte, dtype tensor.DType, reduction collective.Reduction) error {
	j, l, work := t.job, t.job.lib, reductionBuffers.Get().(*transfer)
	if cap(work.data) < len(src) {
		work.data = memory.New(len(src))
	}
	work.data = append(work.data[:0], src...) // MPI cannot give it back early
	work.pin()
	_, err := j.try(func() (bool, error) {
		return true, l.call(l.iallreduce, l.inPlace, uintptr(unsafe.Pointer(&work.data[0])), uintptr(len(src)/dtype.Size()),
			l.types[dtype], l.reductions[reduction], l.world, uintptr(unsafe.Pointer(&work.request)))
	})
	if err := j.await(ctx, work, err); err != nil {
		return err
	}
	copy(dst, work.data)
	reductionBuffers.Put(work)
	return nil
}
