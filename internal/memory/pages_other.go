//go:build !linux && !darwin && !windows

package memory

// Here a mapping is memory of Go's heap, which the collector frees once all of it has been released.

const minMapping = 1 << 20

func mapPages(size int) ([]byte, error) { return New(size), nil }

func commitPages([]byte) error { return nil }

func releasePages([]byte) error { return nil }

func unmapPages([]byte) {}
