//go:build (linux || darwin) && (amd64 || arm64)

package dynlib

import "github.com/ebitengine/purego"

func open(path string, global bool) (uintptr, error) {
	scope := purego.RTLD_LOCAL
	if global {
		scope = purego.RTLD_GLOBAL
	}
	return purego.Dlopen(path, purego.RTLD_NOW|scope)
}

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
