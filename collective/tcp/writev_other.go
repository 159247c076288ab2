//go:build !linux && !darwin

package tcp

import "net"

// nonblockingWriter leaves everything to the write that waits.
func nonblockingWriter(*net.TCPConn) func(head, payload []byte) int {
	return func(_, _ []byte) int { return 0 }
}
