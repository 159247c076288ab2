package testkit

import "testing"

// CI runs each test whole once. It adds -short to the passes that repeat tests, such as that of the race detector,
// which is ten times slower.

// Size returns the extent of a sweep: all of it, or under -short a sample that takes the same paths.
func Size[T any](whole, short T) T {
	if testing.Short() {
		return short
	}
	return whole
}

// SkipIfShort skips a costly test that other tests stand in for when it comes to races and to other kernels.
func SkipIfShort(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves this out")
	}
}
