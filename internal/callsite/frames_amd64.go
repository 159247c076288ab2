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

// returnAddress returns where the function depth frames above its caller will return to, or 0 past the last frame.
func returnAddress(depth int) uintptr

// User returns the innermost caller outside the library, as "folder/file.go:12".
//
//go:noinline
func User() string {
	for depth := range maxDepth {
		pc := returnAddress(depth)
		if pc == 0 {
			break
		}
		slot := &recent[pc%uintptr(len(recent))]
		e := slot.Load()
		if e == nil || e.pc != pc {
			e = lookup(pc)
			slot.Store(e)
		}
		if e.line != "" || e.last {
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
