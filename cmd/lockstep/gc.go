package main

import (
	"os"
	"runtime/debug"
)

// tuneGC sets the collector for data of a size, unless the user has. It returns a function that undoes that.
func (f *trainFlags) tuneGC(dataBytes int) (undo func()) {
	if os.Getenv("GOGC") != "" {
		return func() {}
	}
	before := debug.SetGCPercent(gcPercent(dataBytes + f.messageBytes()))
	return func() { debug.SetGCPercent(before) }
}

// messageBytes is about what a rank of a sharded job has in flight.
func (f *trainFlags) messageBytes() int {
	if f.shard && f.isRank() {
		return 40 << 20
	}
	return 0
}

// gcPercent returns the GOGC for a heap that is nearly all buffers. At Go's default, the little garbage of each step would
// in time double the process's size; but a fifth of a small heap fills every few steps, and each collection stalls one.
func gcPercent(dataBytes int) int {
	const (
		garbageBytes     = 10 << 20
		least, goDefault = 20, 100
	)
	return min(max(100*garbageBytes/max(dataBytes, 1), least), goDefault)
}
