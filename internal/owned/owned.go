// Package owned answers a device's question about any buffer that it is handed: is this one mine?
package owned

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Tag is embedded in a buffer, to whose methods it adds none.
type Tag[Owner any] struct {
	owner *Owner
	freed atomic.Bool
}

func (t *Tag[Owner]) embedded() *Tag[Owner] { return t }

// A Buffer is a pointer to a struct that embeds a Tag.
type Buffer[Owner any] interface{ embedded() *Tag[Owner] }

// Claim gives a new buffer its owner.
func Claim[Owner any](t *Tag[Owner], owner *Owner) { t.owner = owner }

// ErrForeign is the error for a buffer that is not the owner's.
var ErrForeign = invalid.Argument("the buffer belongs to another device; transfer it first")

var errFreed = tensor.Errorf(tensor.FailedPrecondition, "the buffer has been freed")

// By returns b as a B if it is the owner's, and has not been freed.
func By[B Buffer[Owner], Owner any](owner *Owner, b any) (own B, _ error) {
	candidate, ok := b.(B)
	if !ok {
		return own, ErrForeign
	}
	switch tag := candidate.embedded(); {
	case tag.owner != owner:
		return own, ErrForeign
	case tag.freed.Load():
		return own, errFreed
	}
	return candidate, nil
}

// Free marks a buffer as freed. The first time it returns the owner, which is to release it, and after that nil.
func Free[Owner any](t *Tag[Owner]) *Owner {
	if t.freed.Swap(true) {
		return nil
	}
	return t.owner
}
