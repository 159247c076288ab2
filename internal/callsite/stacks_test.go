package callsite

import (
	"fmt"
	"path"
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/internal/callsite/testdata/library"
)

// here returns its caller's line, as User formats one.
func here() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("callsite/%s:%d", path.Base(file), line)
}

//go:noinline
func load(p *int) int { return *p } // has no frame

func TestAFaultIsFoundInAFunctionWithoutAFrame(t *testing.T) {
	const want = "callsite/stacks_test.go:19"
	if got := library.Recovering(func() { load(nil) }, User); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestALineThatWasTooDeepIsFoundWhenItIsNear(t *testing.T) {
	for depth := 2 * maxDepth; depth >= 0; depth-- {
		got, want := library.Nested(depth, User), here()
		if got != want && (got != "" || depth < maxDepth/2) {
			t.Errorf("depth %d: got %q, want %s", depth, got, want)
		}
	}
}

func TestAGoroutineOfTheLibraryHasNoLine(t *testing.T) {
	if got := library.Apart(User); got != "" {
		t.Errorf("got %s", got)
	}
}

func TestFindingAKnownLineAllocatesNothing(t *testing.T) {
	if allocations := testing.AllocsPerRun(10, func() { library.Nested(3, User) }); allocations != 0 {
		t.Errorf("got %v allocations", allocations)
	}
}
