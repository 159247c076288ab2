package cuda

import (
	"cmp"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu/backend"
)

// An event implements [backend.Event].
type event struct {
	queue  *queue
	handle uintptr
}

// Mark makes an event whose waiter sleeps. By default it would spin, on a core that the input pipeline could use.
func (q *queue) Mark() (backend.Event, error) {
	e := &event{queue: q}
	err := q.context.do(func() error {
		if err := q.cu.EventCreate.call(uintptr(unsafe.Pointer(&e.handle)), eventBlockingSync|eventDisableTiming); err != nil {
			return err
		}
		err := q.cu.EventRecord.call(e.handle, q.stream)
		if err == nil {
			err = q.flush()
		}
		if err != nil {
			q.cu.EventDestroy.result(e.handle)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return e, nil
}

func (e *event) Wait() error {
	q := e.queue
	return q.context.do(func() error {
		waitErr := q.cu.EventSynchronize.call(e.handle)
		destroyErr := q.cu.EventDestroy.call(e.handle)
		return cmp.Or(waitErr, destroyErr)
	})
}
