package remote_test

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/parallel"
)

// socketsAt returns both ends of this process's connections to the addresses.
func socketsAt(addresses []string) (sockets []int) {
	listed := func(end unix.Sockaddr) bool {
		tcp, ok := end.(*unix.SockaddrInet4)
		return ok && slices.Contains(addresses, netip.AddrPortFrom(netip.AddrFrom4(tcp.Addr), uint16(tcp.Port)).String())
	}
	for _, file := range kit.Must(os.ReadDir("/proc/self/fd")) {
		socket := kit.Must(strconv.Atoi(file.Name()))
		near, _ := unix.Getsockname(socket)
		far, err := unix.Getpeername(socket)
		if err == nil && (listed(near) || listed(far)) {
			sockets = append(sockets, socket)
		}
	}
	return sockets
}

// This is not parallel, since it goes through all of the process's file descriptors.
func TestTCPGivesUpNoConnectionBeforeTheTimeout(t *testing.T) {
	addresses := append(listen(t, cpu.New(0)), listen(t, cpu.New(0))...)
	d := kit.Over(t, connect(t, addresses, remote.WithTimeout(time.Hour)).Replicas(2)...)
	kit.Run(t, d, func(s scope) { kit.Is(t, parallel.Sum(s, parallel.Pack(s, 1, 2)), 3) })
	sockets := socketsAt(addresses)
	kit.Equal(t, len(sockets), 8) // two sessions and two links
	for _, socket := range sockets {
		limit := time.Duration(kit.Must(unix.GetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT))) * time.Millisecond
		if probes := kit.Must(unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_KEEPALIVE)); probes != 0 || limit <= 2*time.Hour {
			t.Errorf("a socket has keepalive %d, and a user timeout of %v", probes, limit)
		}
	}
}
