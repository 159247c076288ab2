package memory

import (
	"sync"
	"sync/atomic"
)

// A Loan is memory that someone else owns. It goes back when its last holder has let go.
type Loan struct {
	giveBack func()
	holders  int
}

var (
	lending sync.Mutex
	loans   = map[any]*Loan{} // that can still be joined, by the tensor
	open    atomic.Int32
)

// Lend lets CPU devices keep a tensor's memory in place of a copy, until end is called. For memory on Go's heap,
// giveBack is nil.
func Lend(tensor any, giveBack func()) (end func()) {
	l := &Loan{giveBack, 1}
	lending.Lock()
	defer lending.Unlock()
	loans[tensor] = l
	open.Add(1)
	return func() {
		lending.Lock()
		delete(loans, tensor)
		open.Add(-1)
		lending.Unlock()
		l.Release()
	}
}

// Borrow returns the loan of a tensor, for the caller to release, or nil if it is not lent.
func Borrow(tensor any) *Loan {
	if open.Load() == 0 {
		return nil
	}
	lending.Lock()
	defer lending.Unlock()
	l := loans[tensor]
	if l != nil {
		l.holders++
	}
	return l
}

// Release does nothing for a nil loan.
func (l *Loan) Release() {
	if l == nil {
		return
	}
	lending.Lock()
	l.holders--
	last := l.holders == 0
	lending.Unlock()
	if last && l.giveBack != nil {
		l.giveBack()
	}
}

// Foreign reports whether the memory goes back to an owner, and not to the garbage collector. For a nil loan it does not.
func (l *Loan) Foreign() bool { return l != nil && l.giveBack != nil }
