// Package dynlib loads C libraries at run time, without cgo.
package dynlib

import (
	"os"
	"strings"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

// A Library is a shared library.
type Library struct {
	Path    string
	Handle  uintptr // the same for each load of one library
	missing []string
}

// Open loads the first of the paths that the system's loader takes. If it takes none, the error is NotFound.
func Open(global bool, paths ...string) (*Library, error) {
	var reasons []string
	for _, path := range paths {
		handle, err := open(path, global)
		if err == nil {
			return &Library{Path: path, Handle: handle}, nil
		}
		reasons = append(reasons, err.Error())
	}
	return nil, tensor.Errorf(tensor.NotFound, "%s", strings.Join(reasons, "; "))
}

// OpenNamed loads the file that an environment variable names or, if that is not set, the first of the usual ones.
func OpenNamed(variable string, usual ...string) (*Library, error) {
	if path := os.Getenv(variable); path != "" {
		return Open(false, path)
	}
	return Open(false, usual...)
}

// Unload runs what the library has left for the exit of the process, which Go would not, and unmaps it. Few libraries
// can be unloaded safely once they have been used.
func (l *Library) Unload() error {
	defer KeepSignals()()
	return unload(l.Handle)
}

// Has reports whether the library defines a symbol.
func (l *Library) Has(name string) bool { return lookup(l.Handle, name) != 0 }

// Address returns that of a symbol, or 0 if it is missing, which [Library.Err] then reports.
func (l *Library) Address(name string) uintptr {
	address := lookup(l.Handle, name)
	if address == 0 {
		l.missing = append(l.missing, name)
	}
	return address
}

// Err returns a FailedPrecondition that lists the symbols which were asked for and are missing.
func (l *Library) Err() error {
	if l.missing == nil {
		return nil
	}
	return tensor.Errorf(tensor.FailedPrecondition, "%q lacks %s", l.Path, strings.Join(l.missing, ", "))
}

// Pointer turns an address that C returned into a pointer. The memory must be C's.
func Pointer(address uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&address)) }

// String copies a C string.
func String(address uintptr) string {
	if address == 0 {
		return ""
	}
	length := 0
	for *(*byte)(unsafe.Add(Pointer(address), length)) != 0 {
		length++
	}
	return strings.Clone(unsafe.String((*byte)(Pointer(address)), length))
}

// CString returns a copy of s that ends with a zero, for the length of a call.
func CString(s string) *byte { return &append([]byte(s), 0)[0] }
