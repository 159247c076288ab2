package ccl

import (
	"testing"
	"unsafe"
)

// A field that is added in the wrong place would cost each small all-reduce a cache miss, and fail no other test.
func TestAnOfferLiesInTheCacheLineOfTheMutex(t *testing.T) {
	const line = unsafe.Sizeof(cacheLine{})
	if unsafe.Sizeof(uintptr(0)) < 8 {
		t.Skip("the layout is for 64 bits")
	}
	b := newShmBackend(Config{}, 2)
	mutex, offer := uintptr(unsafe.Pointer(&b.mu)), uintptr(unsafe.Pointer(&b.outermost.first))
	if end := offer + unsafe.Sizeof(b.outermost.first) - 1; mutex/line != end/line {
		t.Errorf("the mutex is at %#x and the offer ends at %#x; move the fields of shmBackend", mutex, end)
	}
}
