package cuda

import (
	"cmp"
	"encoding/binary"
	"math"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

// A queue implements [backend.Queue] with a stream.
type queue struct {
	cu      *libcuda
	context *primaryContext
	stream  uintptr
	cublas  *cublas // nil if the products are our kernels

	// mu is held during each call that is given one of the following.
	mu     sync.Mutex
	handle uintptr // of cuBLAS, bound to the stream for good, so that no other stream shares its workspace

	// The latest launch. libcuda copies it during the call, so the next launch uses the same memory. The addresses in
	// extra stay valid because the queue is on the heap, which Go does not move.
	parameters []byte
	size       uintptr
	extra      [5]uintptr
}

func (d *driver) NewQueue() (backend.Queue, error) {
	q := &queue{cu: d.cu, context: d.context, cublas: d.cublas}
	if err := d.context.do(q.create); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, q)
	if q.cublas != nil {
		return multiplier{q}, nil
	}
	return q, nil
}

// create makes a stream that does not wait for the default one, which other libraries may use. Like destroy and flush,
// it needs the context to be current.
func (q *queue) create() error {
	err := q.cu.StreamCreate.call(uintptr(unsafe.Pointer(&q.stream)), streamNonBlocking)
	if err != nil || q.cublas == nil {
		return err
	}
	q.handle, err = q.cublas.newHandle(q.stream)
	if err != nil {
		q.cu.StreamDestroy.result(q.stream)
	}
	return err
}

func (q *queue) destroy() error {
	var handleErr error
	if q.cublas != nil {
		handleErr = q.cublas.Destroy.call(q.handle)
	}
	streamErr := q.cu.StreamDestroy.call(q.stream)
	return cmp.Or(handleErr, streamErr)
}

// flush starts work that the driver holds back to send in a batch, as it does under WSL. It reports a failed stream.
func (q *queue) flush() error {
	result := q.cu.StreamQuery.result(q.stream)
	if result == notReady {
		return nil
	}
	return q.cu.StreamQuery.check(result)
}

// Launch packs the parameters into one buffer. The struct follows the pointers directly, so its alignment is at most 8.
func (q *queue) Launch(k backend.Kernel, groups, threads int, arrays []backend.Memory, numbers []byte) error {
	if groups > math.MaxInt32 {
		return tensor.Errorf(tensor.InvalidArgument, "CUDA launches at most %d groups, not %d; use smaller tensors", math.MaxInt32, groups)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.parameters = q.parameters[:0]
	for _, array := range arrays {
		q.parameters = binary.LittleEndian.AppendUint64(q.parameters, uint64(array))
	}
	q.parameters = append(q.parameters, numbers...)
	q.size = uintptr(len(q.parameters))
	q.extra = [...]uintptr{
		launchBuffer, uintptr(unsafe.Pointer(unsafe.SliceData(q.parameters))),
		launchBufferSize, uintptr(unsafe.Pointer(&q.size)),
		launchEnd,
	}
	return q.context.do(func() error {
		return q.cu.LaunchKernel.call(uintptr(k.(kernel)), uintptr(groups), 1, 1, uintptr(threads), 1, 1, 0, q.stream, 0, uintptr(unsafe.Pointer(&q.extra[0])))
	})
}

func (q *queue) Write(dst backend.Memory, offset int, src []byte) error {
	return q.context.do(func() error {
		return q.cu.MemcpyHtoDAsync.call(uintptr(dst)+uintptr(offset), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), q.stream)
	})
}

func (q *queue) Read(dst []byte, src backend.Memory, offset int) error {
	return q.context.do(func() error {
		return q.cu.MemcpyDtoHAsync.call(uintptr(unsafe.Pointer(&dst[0])), uintptr(src)+uintptr(offset), uintptr(len(dst)), q.stream)
	})
}
