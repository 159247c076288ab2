//go:build !amd64 || purego

package callsite

import (
	"runtime"
	"sync"
)

// lines holds userLine's answer for each address seen.
var lines sync.Map

// User returns the innermost caller outside the library, as "folder/file.go:12".
func User() string {
	// The user is seldom far away, and unwinding costs by the frame.
	var near [6]uintptr
	if line := firstUser(near[:runtime.Callers(2, near[:])]); line != "" {
		return line
	}
	return firstUser(stack())
}

func firstUser(pcs []uintptr) string {
	for _, pc := range pcs {
		line, known := lines.Load(pc)
		if !known {
			frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
			line = userLine(frame)
			lines.Store(pc, line)
		}
		if line != "" {
			return line.(string)
		}
	}
	return ""
}
