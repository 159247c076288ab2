// Package guard turns panics in code that the library calls into errors.
package guard

import (
	"fmt"
	"runtime"
	"strings"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Recover stores a panic in *err as an Internal error that says where it began, or a kernel's lack of memory as
// ResourceExhausted. It must be deferred.
func Recover(err *error) {
	switch value := recover().(type) {
	case nil:
	case *memory.ExhaustedError:
		*err = tensor.Errorf(tensor.ResourceExhausted, "a kernel's scratch memory: %w", value)
	case error:
		*err = tensor.Errorf(tensor.Internal, "panic in %s: %w", origin(), value)
	default:
		*err = tensor.Errorf(tensor.Internal, "panic in %s: %v", origin(), value)
	}
}

// ErrGoexit stands for the result of a function that ended its goroutine.
var ErrGoexit = tensor.Errorf(tensor.Internal, "the goroutine was ended by runtime.Goexit, as t.Fatal does; return an error instead")

func origin() string {
	var pcs [16]uintptr
	frames := runtime.CallersFrames(pcs[:runtime.Callers(3, pcs[:])])
	for {
		frame, more := frames.Next()
		if !more || !strings.HasPrefix(frame.Function, "runtime.") && !strings.HasPrefix(frame.Function, "internal/") {
			return fmt.Sprintf("%s (%s:%d)", frame.Function, frame.File, frame.Line)
		}
	}
}
