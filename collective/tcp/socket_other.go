//go:build !linux

package tcp

import "net"

// canPoll is false, since a rawSocket leaves everything to the reads and writes that wait.
const canPoll = false

type rawSocket struct{ *net.TCPConn }

func newRawSocket(socket *net.TCPConn) *rawSocket { return &rawSocket{socket} }

func (*rawSocket) write(_, _ []byte) int { return 0 }

func (*rawSocket) whenReadable(read func() (done bool)) error {
	for !read() {
	}
	return nil
}

func yieldCore() {}
