package callsite

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
)

func inlined() string { return User() }

func TestUserIsTheNearestLineOutsideTheLibrary(t *testing.T) {
	for range 2 { // the second answer comes from the cache
		_, _, line, _ := runtime.Caller(0)
		if got, want := User(), fmt.Sprint("callsite/callsite_test.go:", line+1); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if got, want := inlined(), "callsite/callsite_test.go:10"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTheStandardLibraryIsNotTheUser(t *testing.T) {
	_, _, line, _ := runtime.Caller(0)
	got := sync.OnceValue(User)()
	if want := fmt.Sprint("callsite/callsite_test.go:", line+1); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestTrimmedNamesAreToldApartByModule(t *testing.T) {
	defer func(folder string, paths func() []string) { goRoot, modules = folder, paths }(goRoot, modules)
	goRoot, modules = "", func() []string { return []string{"app", "local"} }
	for file, want := range map[string]bool{
		"slices/iter.go": true, "internal/sync/mutex.go": true, "application/x.go": true,
		"app/main.go": false, "local@v0.0.0/x.go": false, "example.com/m/x.go": false, "./main.go": false,
	} {
		if inGo(file) != want {
			t.Errorf("inGo(%q) is %t", file, !want)
		}
	}
}

// A new goroutine's stack is small, so at some depth it moves during the search.
func TestTheLineIsFoundThroughManyFramesOfAStackThatMoves(t *testing.T) {
	for depth := range 12 {
		_, _, line, _ := runtime.Caller(0)
		call := func(f func() string) string { return f() }
		nested, found := User, make(chan string)
		for range depth {
			nested = sync.OnceValue(nested)
		}
		go func() { found <- call(nested) }()
		if got, want := <-found, fmt.Sprintf("callsite/callsite_test.go:%d", line+1); got != want {
			t.Errorf("depth %d: got %s, want %s", depth, got, want)
		}
	}
}
