package memory

import "sync"

// A Loan lets CPU devices keep a tensor's memory in place of a copy. The memory goes back when its last holder has let go.
type Loan struct {
	giveBack func() // nil for memory on Go's heap

	mu      sync.Mutex // guards the rest
	holders int        // the lender among them, until it ends the loan
	ended   bool       // nobody else can join
}

// Terms is embedded in a tensor, to whose methods it adds none. So a loan travels with its tensor, through any wrapper.
type Terms struct{ loan *Loan }

func (t *Terms) embedded() *Terms { return t }

// A Lendable is a *tensor.Tensor. One can be lent only before another goroutine has seen it.
type Lendable interface{ embedded() *Terms }

// Lend offers a tensor whose memory someone else owns, until end is called.
func Lend(t Lendable, giveBack func()) (end func()) {
	l := &Loan{giveBack: giveBack, holders: 1}
	t.embedded().loan = l
	return func() {
		l.mu.Lock()
		l.ended = true
		l.mu.Unlock()
		l.Release()
	}
}

// WorthSharing is the least size of a tensor whose copy is worth saving.
const WorthSharing = 1 << 20

// Donate offers for good a tensor of the given size that nobody will change, if it is large.
func Donate(t Lendable, size int) {
	if size >= WorthSharing {
		Lend(t, nil)
	}
}

// Borrow returns the loan of a tensor, for the caller to release, or nil if it is not on offer.
func Borrow(t Lendable) *Loan {
	l := t.embedded().loan
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return nil
	}
	l.holders++
	return l
}

// Release does nothing for a nil loan.
func (l *Loan) Release() {
	if l == nil {
		return
	}
	l.mu.Lock()
	l.holders--
	last := l.holders == 0
	l.mu.Unlock()
	if last && l.giveBack != nil {
		l.giveBack()
	}
}

// Foreign reports whether the memory goes back to an owner, and not to the garbage collector. For a nil loan it does not.
func (l *Loan) Foreign() bool { return l != nil && l.giveBack != nil }
