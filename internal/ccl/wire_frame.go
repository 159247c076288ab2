package ccl

import (
	"math/bits"
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
)

// A Frame is the memory of one message. It has one owner at a time, and the last releases it.
type Frame struct {
	Bytes  []byte
	pooled *[]byte
}

// framePools holds frames by class. Those of class c have room for a header and 1<<c bytes.
var framePools [maxPayloadLog + 1]sync.Pool

func frameClass(size int) int {
	const smallest = 8
	return max(bits.Len(uint(max(size-HeaderSize-1, 0))), smallest)
}

// NewFrame returns one of the given size, which is not cleared. One of more than MaxMessage bytes is not pooled.
func NewFrame(size int) Frame {
	if size > MaxMessage {
		return Frame{Bytes: memory.New(size)}
	}
	class := frameClass(size)
	pooled, ok := framePools[class].Get().(*[]byte)
	if !ok {
		pooled = new(memory.New(HeaderSize + 1<<class))
	}
	return Frame{(*pooled)[:size], pooled}
}

// Release lets the memory be used again.
func (f Frame) Release() {
	if f.pooled != nil {
		framePools[frameClass(len(*f.pooled))].Put(f.pooled)
	}
}
