package tcp

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// canPoll says that a rawSocket's reads do not wait.
const canPoll = true

// A rawSocket reads and writes without waiting, and without an allocation. One read and one write may overlap.
type rawSocket struct {
	conn syscall.RawConn

	reading struct {
		call   func(fd uintptr)
		buffer []byte
		n      int
		err    error
	}
	writing struct {
		call  func(fd uintptr) bool
		parts [2][]byte
		n     int
	}
}

func newRawSocket(socket *net.TCPConn) *rawSocket {
	s := &rawSocket{}
	s.conn, _ = socket.SyscallConn() // it fails only for a nil socket
	r, w := &s.reading, &s.writing
	r.call = func(fd uintptr) { r.n, r.err = unix.Read(int(fd), r.buffer) }
	w.call = func(fd uintptr) bool {
		w.n, _ = unix.Writev(int(fd), w.parts[:])
		return true
	}
	return s
}

// write returns how much the socket has taken. It leaves any error for the write that waits to find again.
func (s *rawSocket) write(head, payload []byte) int {
	w := &s.writing
	w.parts, w.n = [2][]byte{head, payload}, 0
	_ = s.conn.Write(w.call)
	clear(w.parts[:])
	return max(w.n, 0)
}

// Read returns errWouldBlock if nothing has come. It does not take the socket's read lock, which whenReadable holds.
func (s *rawSocket) Read(buffer []byte) (int, error) {
	r := &s.reading
	r.buffer = buffer
	err := s.conn.Control(r.call)
	r.buffer = nil
	switch {
	case err != nil:
		return 0, err
	case errors.Is(r.err, unix.EAGAIN) || errors.Is(r.err, unix.EINTR):
		return 0, errWouldBlock
	case r.err != nil:
		return 0, os.NewSyscallError("read", r.err)
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}

// whenReadable calls read, and again whenever more has come, until it is done.
func (s *rawSocket) whenReadable(read func() (done bool)) error {
	return s.conn.Read(func(uintptr) bool { return read() })
}

// yieldCore lets another process run, which on a crowded machine may be the one that is awaited.
func yieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
