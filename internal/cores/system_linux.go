package cores

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// current returns the number of the core that the caller was just running on, or 0 if that is not known.
func current() int {
	var core uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0) // a failure leaves 0
	return int(core)
}

// parentCores returns how many cores the parent process may run on, or 0 if that is not known.
func parentCores() int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(os.Getppid(), &set) != nil {
		return 0
	}
	return set.Count()
}
