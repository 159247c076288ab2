//go:build !linux

package cores

// parentCores returns 0, for not known.
func parentCores() int { return 0 }

// current returns 0, for not known.
func current() int { return 0 }
