package worker

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/tensor"
)

// A budget counts what a worker holds for its clients. A nil one has no limit.
type budget struct {
	limit   int64
	used    atomic.Int64
	reclaim func() bool // frees something that can be made again, if there is any
}

func (b *budget) Reserve(bytes int) error {
	if b == nil {
		return nil
	}
	for int64(bytes) <= b.limit {
		used := b.used.Load()
		if int64(bytes) > b.limit-used {
			if !b.reclaim() {
				break
			}
		} else if b.used.CompareAndSwap(used, used+int64(bytes)) {
			return nil
		}
	}
	return b.exhausted(bytes)
}

func (b *budget) exhausted(bytes int) error {
	return tensor.Errorf(tensor.ResourceExhausted, "the worker cannot hold %d more bytes, with %d in use and a limit of %d; release handles, or raise its limit",
		bytes, b.used.Load(), b.limit)
}

func (b *budget) Release(bytes int) {
	if b != nil {
		b.used.Add(-int64(bytes))
	}
}
