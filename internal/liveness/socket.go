package liveness

import (
	"net"
	"time"
)

// DisableTCPTimeouts leaves it to a [Watch] when a silent peer is given up. TCP then retransmits for longestSilence, with
// pauses no longer than those between heartbeats. Where the system refuses an option, its own limit applies.
func DisableTCPTimeouts(conn net.Conn, longestSilence time.Duration) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	_ = tcp.SetKeepAlive(false)
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(socket uintptr) { keepRetransmitting(socket, longestSilence, maxHeartbeatInterval) })
	}
}
