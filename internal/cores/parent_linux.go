package cores

import (
	"os"

	"golang.org/x/sys/unix"
)

// parentCores returns how many cores the parent process may run on, or 0 if that is not known.
func parentCores() int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(os.Getppid(), &set) != nil {
		return 0
	}
	return set.Count()
}
