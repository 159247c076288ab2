package mpi

import (
	"context"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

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
		err = invalid.Argument("the ranks began MPI's own all-reduces in different orders; do not overlap them")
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

var reductionBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (t nativeTransport) allReduce(ctx context.Context, dst, src []byte, dtype tensor.DType, reduction collective.Reduction) error {
	j, l, buffer := t.job, t.job.lib, reductionBuffers.Get().(*[]byte)
	if cap(*buffer) < len(src) {
		*buffer = memory.New(len(src))
	}
	work := newTransfer(append((*buffer)[:0], src...)) // MPI cannot give it back early
	err := j.locked(func() error {
		return l.call(l.iallreduce, l.inPlace, uintptr(unsafe.Pointer(&work.data[0])), uintptr(len(src)/dtype.Size()),
			l.types[dtype], l.reductions[reduction], l.world, uintptr(unsafe.Pointer(&work.request)))
	})
	if err != nil {
		work.release()
		return err
	}
	if err := j.await(ctx, work); err != nil {
		return err
	}
	copy(dst, work.data)
	work.release()
	reductionBuffers.Put(buffer)
	return nil
}
