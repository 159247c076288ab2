package cuda

import (
	"fmt"
	"reflect"

	"github.com/lockstep/lockstep/internal/dynlib"
)

// A function is one of a C library, whose arguments are integers or pointers.
type function struct {
	name    string
	address uintptr
	explain func(name string, result int32) error
}

// result calls the function. A Go pointer must be converted in the call itself.
//
//go:uintptrescapes
func (f *function) result(args ...uintptr) int32 { return int32(dynlib.Call(f.address, args...)) }

// call is result for a caller that treats all failures alike.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) error { return f.check(f.result(args...)) }

// text calls a function that returns a constant string.
func (f *function) text(arg uintptr) string { return dynlib.String(dynlib.Call(f.address, arg)) }

// check returns the error for a result of the function, or nil for success.
func (f *function) check(result int32) error {
	if result == 0 {
		return nil
	}
	return f.explain(f.name, result)
}

// bind fills a struct of functions. The symbol of each is the prefix, the field's name and its version tag.
func bind(so *dynlib.Library, functions any, prefix string, explain func(string, int32) error) error {
	for field, value := range reflect.ValueOf(functions).Elem().Fields() {
		name := prefix + field.Name
		address := so.Address(name + field.Tag.Get("version"))
		value.Set(reflect.ValueOf(function{name, address, explain}))
	}
	return so.Err()
}

// toolkitPaths returns where a library of the toolkit may be, for each release up to the newest, newest first.
func toolkitPaths(library string, newest int) []string {
	var paths []string
	for release := newest; release >= oldestRelease; release-- {
		file := fmt.Sprintf("%s.so.%d", library, release)
		paths = append(paths, file, "/usr/local/cuda/lib64/"+file)
	}
	return paths
}
