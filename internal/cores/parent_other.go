//go:build !linux

package cores

// parentCores returns 0, for not known.
func parentCores() int { return 0 }
