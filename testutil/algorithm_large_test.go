//go:build !race

package testutil_test

import (
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// The race detector would make these ten times as slow, and smaller groups take the same paths.

// To measure it: go test -c ./testutil && time ./testutil.test -test.run RingOf64
func TestARingOf64IsAnAllReduce(t *testing.T) {
	kit.SkipIfShort(t)
	kit.OK(t, testutil.CheckCollective(t, testutil.AllReduce, ringAllReduce, testutil.WithGroupSizes(64)))
}

func TestSumsAreExactInTheLargestGroup(t *testing.T) {
	kit.OK(t, testutil.CheckCollective(t, testutil.AllReduce, libraryAllReduce[float32], testutil.WithGroupSizes(1024), testutil.WithLengths(9), testutil.WithCrashPoints(0)))
}
