package ccl

import (
	"unsafe"

	"github.com/lockstep/lockstep/internal/kernel"
)

// An offer is all that the other member of a group of two needs to do a small all-reduce. It fits into the cache line of the
// mutex, which that member must fetch anyway, so the request's lines stay with their owner. The zero value offers nothing.
type offer struct {
	signature [8]byte
	dst, src  *byte
}

// offer returns none unless the reduction's tree is a single node, which takes less time than setting up a reducer.
func (l *shmLink) offer() (o offer) {
	r := l.request
	if len(l.group.links) != 2 || r.Kind != AllReduce || r.Reduction == Mean || len(r.buffers) != 1 {
		return o
	}
	b := &r.buffers[0]
	isShort := len(r.signature) > 0 && len(r.signature) <= len(o.signature)
	if !isShort || len(b.src) == 0 || len(b.src) > serialBytes || accumulatorType(b.dtype) != b.dtype {
		return o
	}
	copy(o.signature[:], r.signature)
	o.dst, o.src = &b.dst[0], &b.src[0]
	return o
}

func (o offer) matches(other offer) bool { return o.src != nil && o.signature == other.signature }

// accept does the round's work. Signatures that match give the other member's buffers the type and length of this one's.
func (l *shmLink) accept(other offer, round uint64) {
	own := &l.request.buffers[0]
	left, right := own.src, unsafe.Slice(other.src, len(own.src))
	if l.index == 1 {
		left, right = right, left
	}
	kernel.Combine(reductions[l.request.Reduction].op, own.dtype, own.dst, left, right)
	copy(unsafe.Slice(other.dst, len(own.dst)), own.dst)
	l.group.advance(finished(round))
}
