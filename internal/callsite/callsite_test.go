package callsite

import (
	"fmt"
	"runtime"
	"testing"
)

func inlined() string { return User() }

func TestUserIsTheNearestLineOutsideTheLibrary(t *testing.T) {
	for range 2 { // the second answer comes from the cache
		_, _, line, _ := runtime.Caller(0)
		if got, want := User(), fmt.Sprint("callsite/callsite_test.go:", line+1); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if got, want := inlined(), "callsite/callsite_test.go:9"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
