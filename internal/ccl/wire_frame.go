package ccl

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/memory"
)

// A Frame is the memory of one message. It has one owner at a time, and the last releases it.
type Frame struct {
	Bytes  []byte // may be cut short, but keeps its start and its capacity
	pooled bool
}

// framePools holds the first byte of each spare frame, by class. Those of class c have room for a header and 1<<c bytes.
var framePools [maxPayloadLog + 1]sync.Pool

func frameClass(size int) int {
	const smallest = 8
	return max(bits.Len(uint(max(size-HeaderSize-1, 0))), smallest)
}

func frameCapacity(class int) int { return HeaderSize + 1<<class }

// NewFrame returns one of the given size, which is not cleared. One of more than MaxMessage bytes is not pooled.
func NewFrame(size int) Frame {
	if size > MaxMessage {
		return Frame{Bytes: memory.New(size)}
	}
	class := frameClass(size)
	if spare, ok := framePools[class].Get().(*byte); ok {
		return Frame{unsafe.Slice(spare, frameCapacity(class))[:size], true}
	}
	return Frame{memory.New(frameCapacity(class))[:size:frameCapacity(class)], true}
}

// AdoptFrame takes over memory that nobody else uses. That goes to the pool if it has the size of a frame from there.
func AdoptFrame(data []byte) Frame {
	return Frame{data, cap(data) <= MaxMessage && cap(data) == frameCapacity(frameClass(cap(data)))}
}

// Release lets the memory be used again.
func (f Frame) Release() {
	if f.pooled {
		framePools[frameClass(cap(f.Bytes))].Put(unsafe.SliceData(f.Bytes))
	}
}
