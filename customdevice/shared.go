package customdevice

import (
	"context"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/ir"
)

// A device that declines Alias has one reference to each buffer. Fallback makes more by returning the same buffer again,
// and holding back all frees but the last. That is sound only for a caller that frees through a Fallback, as scopes and
// queues do. Any other may free on the device itself, and so gets a copy.

type sharing = ir.Sharing

// A sharingKey finds in a context whether one Fallback may share, where that is not as usual.
type sharingKey struct{ fallback *Fallback }

func (f *Fallback) mayShare(ctx context.Context) bool {
	if may, ok := ctx.Value(sharingKey{f}).(bool); ok {
		return may
	}
	return bool(f.sharing)
}

// unshared returns the context for an op whose operands or results belong to callers of other devices.
func (f *Fallback) unshared(ctx context.Context) context.Context {
	if !f.mayShare(ctx) {
		return ctx
	}
	return context.WithValue(ctx, sharingKey{f}, false)
}

// forDevice lets a Fallback directly beneath f share when f may, so that counting fallbacks adds none.
func (f *Fallback) forDevice(ctx context.Context) context.Context {
	if inner, ok := f.device.(*Fallback); ok && f.mayShare(ctx) {
		return context.WithValue(ctx, sharingKey{inner}, true)
	}
	return ctx
}

// shared is for the whole process, since a value outlives the Fallback of the step that made it.
var shared references

type references struct {
	total atomic.Int64 // of the counts, so that a free takes no lock while nothing is shared

	mu     sync.Mutex
	counts map[heldBuffer]int // beyond the device's own reference; never 0
}

type heldBuffer struct {
	device Device
	buffer Buffer
}

// canCount reports whether a map would find the buffer again. It would not find one that holds a slice, or a NaN.
func canCount(b Buffer) bool {
	v := reflect.ValueOf(b)
	again := b
	return v.Comparable() && b == again
}

func (r *references) add(d Device, b Buffer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.counts == nil {
		r.counts = map[heldBuffer]int{}
	}
	r.counts[heldBuffer{d, b}]++
	r.total.Add(1)
}

// remove gives up a reference, and reports false if only the device's own is left.
func (r *references) remove(d Device, b Buffer) bool {
	if r.total.Load() == 0 || !canCount(b) {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	key := heldBuffer{d, b}
	switch r.counts[key] {
	case 0:
		return false
	case 1:
		delete(r.counts, key)
	default:
		r.counts[key]--
	}
	r.total.Add(-1)
	return true
}
