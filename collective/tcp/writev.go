//go:build linux || darwin

package tcp

import (
	"net"

	"golang.org/x/sys/unix"
)

// nonblockingWriter returns a function that makes one system call and no allocation. Its calls must not overlap. It leaves
// any error for the write that waits to find again.
func nonblockingWriter(socket *net.TCPConn) func(head, payload []byte) int {
	raw, _ := socket.SyscallConn() // it fails only for a nil socket
	var parts [2][]byte
	var written int
	writev := func(fd uintptr) bool {
		written, _ = unix.Writev(int(fd), parts[:])
		return true
	}
	return func(head, payload []byte) int {
		parts, written = [2][]byte{head, payload}, 0
		_ = raw.Write(writev)
		clear(parts[:])
		return max(written, 0)
	}
}
