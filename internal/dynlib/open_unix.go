//go:build (linux || darwin) && (amd64 || arm64)

package dynlib

import (
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

func open(path string, global bool) (uintptr, error) {
	defer KeepSignals()()
	scope := purego.RTLD_LOCAL
	if global {
		scope = purego.RTLD_GLOBAL
	}
	return purego.Dlopen(path, purego.RTLD_NOW|scope)
}

func unload(handle uintptr) error { return purego.Dlclose(handle) }

func lookup(handle uintptr, name string) uintptr {
	address, _ := purego.Dlsym(handle, name) // 0 says as much
	return address
}

// Call calls a C function whose arguments and result are integers or pointers. Convert a Go pointer in the call itself.
//
//go:uintptrescapes
func Call(function uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, args...)
	return result
}

// signals lets calls of KeepSignals overlap. Only the first saves, since a later one might save a library's handlers.
var signals struct {
	sync.Mutex
	users   int
	restore func()
}

// KeepSignals returns a function that gives Go back its signal handlers. Some libraries put in their own, which would
// turn a panic into a crash.
func KeepSignals() (restore func()) {
	signals.Lock()
	defer signals.Unlock()
	if signals.users == 0 {
		signals.restore = saveSignals()
	}
	signals.users++
	return func() {
		signals.Lock()
		defer signals.Unlock()
		signals.users--
		signals.restore()
	}
}

func saveSignals() (restore func()) {
	sigaction, saved := lookup(purego.RTLD_DEFAULT, "sigaction"), map[syscall.Signal]*[32]uint64{} // room for any system's struct
	for _, s := range []syscall.Signal{
		syscall.SIGSEGV, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGILL, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1,
	} {
		if action := new([32]uint64); sigaction != 0 && int32(Call(sigaction, uintptr(s), 0, uintptr(unsafe.Pointer(action)))) == 0 {
			saved[s] = action
		}
	}
	return func() {
		for s, action := range saved {
			Call(sigaction, uintptr(s), uintptr(unsafe.Pointer(action)), 0)
		}
	}
}

// Callback returns a C function that calls f, from any thread. It is never freed.
func Callback(f func(uintptr)) uintptr { return purego.NewCallback(f) }
