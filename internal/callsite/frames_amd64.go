//go:build !purego && !noframepointers

package callsite

import (
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// Every op records its line, and runtime.Callers would cost more than the rest of its dispatch. So User follows
// frame pointers, as the runtime's tracer does, and asks the runtime only about addresses it has not seen.
//
// It leaves the search to the runtime's unwinder wherever the chain cannot be trusted:
//
//   - where C called Go, and where GODEBUG has tracefpunwindoff, as traceStack in the runtime does;
//   - where a pointer does not lead to a higher frame of the goroutine's stack, as the runtime's debugCheckBP demands;
//   - where a return address is in no Go function, or the runtime injected the call.

// An entry is what is known of a return address. It never changes, so goroutines share it.
type entry struct {
	pc        uintptr
	line      string // "" in the library
	outermost bool   // the goroutine began here
	untrusted bool   // the chain must not be followed from here
}

var (
	entries sync.Map                    // every address seen in a Go function
	recent  [1021]atomic.Pointer[entry] // a faster, lossy index of entries

	switchedOff = forbidsFramePointers(os.Getenv("GODEBUG"))
)

// forbidsFramePointers reads a value of GODEBUG, in which the last valid setting counts.
func forbidsFramePointers(godebug string) (forbids bool) {
	for setting := range strings.SplitSeq(godebug, ",") {
		name, value, _ := strings.Cut(setting, "=")
		if n, err := strconv.Atoi(value); name == "tracefpunwindoff" && err == nil {
			forbids = n != 0
		}
	}
	return forbids
}

// frameAt returns a frame's return address, and the offset of the next frame. Offsets count from its caller's frame,
// and so stay true when the stack moves. If the offset is unaligned or past the end of the goroutine's stack, it reads
// nothing and returns zeros.
func frameAt(offset uintptr) (pc, next uintptr)

// User returns the innermost caller outside the library, as "folder/file.go:12".
//
//go:noinline
func User() string {
	if switchedOff {
		return unwind()
	}
	var offset uintptr
	for range maxDepth {
		pc, next := frameAt(offset)
		slot := &recent[pc%uintptr(len(recent))]
		e := slot.Load()
		if e == nil || e.pc != pc {
			e = lookup(pc)
			slot.Store(e)
		}
		if e.line != "" || e.outermost {
			return e.line
		}
		if e.untrusted || next <= offset {
			return unwind()
		}
		offset = next
	}
	return ""
}

func lookup(pc uintptr) *entry {
	if e, known := entries.Load(pc); known {
		return e.(*entry)
	}
	function := runtime.FuncForPC(pc - 1)
	if function == nil {
		return &entry{pc: pc, untrusted: true}
	}
	name := runtime.FuncForPC(function.Entry()).Name() // not that of a function inlined at pc
	e := &entry{pc: pc, line: resolve(pc, function), outermost: name == "runtime.goexit", untrusted: breaksChain(name)}
	entries.Store(pc, e)
	return e
}

// breaksChain reports whether the caller of a function may have no frame pointer: it is C, or was interrupted anywhere.
func breaksChain(function string) bool {
	return slices.ContainsFunc([]string{"runtime.cgocallback", "runtime.sigpanic", "runtime.debugCall"}, func(prefix string) bool {
		return strings.HasPrefix(function, prefix)
	})
}

// resolve looks through the calls that were inlined at pc, an address of the function on the current stack.
func resolve(pc uintptr, function *runtime.Func) string {
	pcs := wholeStack()
	index := slices.Index(pcs, pc)
	if index < 0 {
		return "" // a wrapper that the compiler made
	}
	for frames := runtime.CallersFrames(pcs[index:]); ; {
		frame, more := frames.Next()
		if frame.Entry != function.Entry() {
			return ""
		}
		if line := UserLine(frame); line != "" || frame.Func != nil || !more {
			return line
		}
	}
}

// wholeStack returns all return addresses of the calling goroutine. With only some, resolve would take a deep frame of
// the user's for a wrapper, and that would be remembered.
func wholeStack() []uintptr {
	for size := maxDepth; ; size *= 2 {
		pcs := make([]uintptr, size)
		if n := runtime.Callers(1, pcs); n < size {
			return pcs[:n]
		}
	}
}
