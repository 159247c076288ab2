package callsite

import (
	"runtime"
	"sync"
)

// lines holds UserLine's answer for each address that unwind has seen.
var lines sync.Map

// unwind does User's work with the runtime's unwinder, which is right on any stack.
func unwind() string {
	// The user is seldom far away, and unwinding costs by the frame.
	const ours = 3 // Callers, unwind and User
	var near [6]uintptr
	if line := firstUser(near[:runtime.Callers(ours, near[:])]); line != "" {
		return line
	}
	far := make([]uintptr, maxDepth)
	return firstUser(far[:runtime.Callers(ours, far)])
}

func firstUser(pcs []uintptr) string {
	for _, pc := range pcs {
		line, known := lines.Load(pc)
		if !known {
			frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
			line = UserLine(frame)
			lines.Store(pc, line)
		}
		if line != "" {
			return line.(string)
		}
	}
	return ""
}
