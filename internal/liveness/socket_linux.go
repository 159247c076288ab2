package liveness

import (
	"time"

	"golang.org/x/sys/unix"
)

// keepRetransmitting lifts TCP's limit of about a quarter of an hour. From Linux 6.15 on it also bounds the pause between
// tries, which would otherwise stretch an outage to as much as twice its length.
func keepRetransmitting(socket uintptr, longestSilence, longestPause time.Duration) {
	_ = unix.SetsockoptInt(int(socket), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(longestSilence.Milliseconds()))
	_ = unix.SetsockoptInt(int(socket), unix.IPPROTO_TCP, unix.TCP_RTO_MAX_MS, int(longestPause.Milliseconds()))
}
