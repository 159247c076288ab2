package testkit

import "syscall"

// setUlimit limits what /proc/self/status has under a key.
func setUlimit(counted string, bytes int) error {
	resource := map[string]int{"VmSize": syscall.RLIMIT_AS, "VmData": syscall.RLIMIT_DATA}[counted]
	return syscall.Setrlimit(resource, &syscall.Rlimit{Cur: uint64(bytes), Max: uint64(bytes)})
}
