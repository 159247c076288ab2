//go:build !((linux || darwin) && (amd64 || arm64))

package dynlib

import "fmt"

func open(path string, _ bool) (uintptr, error) {
	return 0, fmt.Errorf("%s: C libraries can be loaded only on Linux and macOS, on amd64 and arm64", path)
}

func lookup(uintptr, string) uintptr { return 0 }

// Call is never reached, since no library opens.
func Call(uintptr, ...uintptr) uintptr { return 0 }

func unload(uintptr) error { return nil }

// KeepSignals has nothing to keep them from.
func KeepSignals() (restore func()) { return func() {} }

// Callback returns 0, since there is no C to call it.
func Callback(func(uintptr)) uintptr { return 0 }
