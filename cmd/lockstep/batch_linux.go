package main

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// scheduleAsBatch keeps this process's threads from taking the core of whoever wakes them. A client on the same machine would
// otherwise wait for one worker's whole call before it could start the next. Later threads inherit that, and a policy that the
// user has chosen stays. Where the system refuses, only speed is lost.
func scheduleAsBatch() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		attributes, err := unix.SchedGetAttr(id, 0)
		if err == nil && attributes.Policy == unix.SCHED_NORMAL {
			attributes.Policy = unix.SCHED_BATCH
			_ = unix.SchedSetAttr(id, attributes, 0)
		}
	}
}
