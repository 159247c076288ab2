package cuda

import (
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
)

func (d *driver) Allocate(size int) (backend.Memory, error) {
	var address uintptr
	err := d.context.do(func() error {
		return d.cu.MemAlloc.call(uintptr(unsafe.Pointer(&address)), uintptr(size))
	})
	if err != nil {
		return 0, fmt.Errorf("allocating %d bytes on %s: %w", size, d.properties.Model, err)
	}
	return backend.Memory(address), nil
}

// Free waits for every queue first: cuMemFree may wait, but does not promise to.
func (d *driver) Free(m backend.Memory) {
	d.note(d.context.do(func() error {
		d.drain()
		return d.cu.MemFree.call(uintptr(m))
	}))
}

// Pin returns memory that counts as pinned for every GPU, so that a copy between two of them can pass through it.
func (d *driver) Pin(size int) ([]byte, error) {
	var address uintptr
	err := d.context.do(func() error {
		return d.cu.MemHostAlloc.call(uintptr(unsafe.Pointer(&address)), uintptr(size), hostAllocPortable)
	})
	if err != nil {
		return nil, fmt.Errorf("pinning %d bytes of the host's memory: %w", size, err)
	}
	return unsafe.Slice((*byte)(dynlib.Pointer(address)), size), nil
}

func (d *driver) Unpin(pinned []byte) {
	d.note(d.context.do(func() error {
		return d.cu.MemFreeHost.call(uintptr(unsafe.Pointer(&pinned[0])))
	}))
}
