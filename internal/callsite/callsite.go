// Package callsite finds the line of the user's program that called into the library.
package callsite

import (
	"fmt"
	"path"
	"runtime"
	"strings"
)

const (
	module   = "github.com/lockstep/lockstep/"
	maxDepth = 64
)

// stack returns the return addresses of the calling goroutine.
func stack() []uintptr {
	pcs := make([]uintptr, maxDepth)
	return pcs[:runtime.Callers(1, pcs)]
}

// userLine formats a frame as "folder/file.go:12", or returns "" if the frame is the library's or the runtime's.
func userLine(frame runtime.Frame) string {
	name, inModule := strings.CutPrefix(frame.Function, module)
	isProgram := strings.HasPrefix(name, "cmd/") || strings.HasPrefix(name, "examples/")
	if inModule && !isProgram && !strings.HasSuffix(frame.File, "_test.go") || strings.HasPrefix(name, "runtime.") || strings.HasPrefix(name, "runtime/") {
		return ""
	}
	folder, file := path.Split(frame.File)
	return fmt.Sprintf("%s:%d", path.Join(path.Base(folder), file), frame.Line)
}
