//go:build !purego

package callsite

import (
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// Every op records its line, and runtime.Callers would cost more than the rest of its dispatch. So User follows
// frame pointers, as the runtime's tracer does, and asks the runtime only about addresses it has not seen.

type entry struct {
	pc   uintptr
	line string // "" in the library
	last bool   // C called Go here, and C's frames may have no frame pointer
}

var (
	entries sync.Map                    // every address seen
	recent  [1021]atomic.Pointer[entry] // a faster, lossy index of entries
)

// frameAt returns a frame's return address, and the offset of the next frame, or 0 after the last. Offsets count from
// its caller's frame, and so stay true when the stack moves.
func frameAt(offset uintptr) (pc, next uintptr)

// User returns the innermost caller outside the library, as "folder/file.go:12".
//
//go:noinline
func User() string {
	var pc, offset uintptr
	for range maxDepth {
		pc, offset = frameAt(offset)
		slot := &recent[pc%uintptr(len(recent))]
		e := slot.Load()
		if e == nil || e.pc != pc {
			e = lookup(pc)
			slot.Store(e)
		}
		if e.line != "" || e.last || offset == 0 {
			return e.line
		}
	}
	return ""
}

func lookup(pc uintptr) *entry {
	e, known := entries.Load(pc)
	if !known {
		fromC := strings.HasPrefix(runtime.FuncForPC(pc-1).Name(), "runtime.cgocallback")
		e, _ = entries.LoadOrStore(pc, &entry{pc, resolve(pc), fromC})
	}
	return e.(*entry)
}

// resolve looks through the calls that were inlined at pc, an address on the current stack.
func resolve(pc uintptr) string {
	pcs := stack()
	index := slices.Index(pcs, pc)
	if index < 0 {
		return "" // a wrapper that the compiler made
	}
	function := runtime.FuncForPC(pc - 1).Entry()
	for frames := runtime.CallersFrames(pcs[index:]); ; {
		frame, more := frames.Next()
		if frame.Entry != function {
			return ""
		}
		if line := userLine(frame); line != "" || frame.Func != nil || !more {
			return line
		}
	}
}
