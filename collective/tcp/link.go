package tcp

import (
	"context"
	"net"
	"time"

	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// A link is one connection to another rank. Its reader always reads, so a write waits only for the network, or for a
// process that has stopped. Every wait ends when the link does, and the link ends when it has been silent for the timeout.
type link struct {
	// These never change.
	socket *net.TCPConn
	raw    *rawSocket
	ctx    context.Context // ends with the link, and says why
	cancel context.CancelCauseFunc
	heard  func()
	wake   chan struct{} // holds at most one signal, for keepAlive

	handshake // does not change once it is over
	writer
	reader reader
}

// newLink starts the watch, to which the whole handshake is one silence. Nobody can write a frame until serve is called.
func (t *transport) newLink(socket *net.TCPConn) *link {
	liveness.DisableTCPTimeouts(socket, 2*maxTimeout) // a whole job may be suspended, with its buffers full
	l := &link{socket: socket, wake: make(chan struct{}, 1), handshake: handshake{security: &t.security, stream: socket}}
	l.turn = make(chan struct{}, 1)
	l.raw = newRawSocket(socket)
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.heard = liveness.Watch(l.ctx, t.Timeout, &t.running, func(silence error) {
		_ = socket.SetLinger(0) // or the system would go on sending what is left
		l.end(silence)
	})
	return l
}

// end closes the link at once. The first cause counts.
func (l *link) end(cause error) {
	l.cancel(cause)
	_ = l.socket.Close()
}

// remoteHost returns the IP address of the other side.
func (l *link) remoteHost() string { return hostOf(l.socket.RemoteAddr()) }

func hostOf(address net.Addr) string {
	host, _, _ := net.SplitHostPort(address.String()) // that of a socket has a port
	return host
}

var (
	errGoodbye = tensor.Errorf(tensor.Aborted, "it has closed its transport") // which is no fault of the network's
	errCutOff  = tensor.Errorf(tensor.Unavailable, "its connection ended without a goodbye, as when a process is killed")
)

// serve reads from a link whose handshake is over, and returns when that has ended.
func (t *transport) serve(rank int, l *link) {
	t.startReading(rank, l)
	l.heard()
	l.pollPeer = func() bool { return t.pollPeer(rank) }
	l.turn <- struct{}{}
	t.running.Go(func() { t.keepAlive(l) })
	err := l.readToEnd()
	if isNetworkError(err) {
		err = errCutOff
	}
	l.end(err)
	t.unlink(rank, l, context.Cause(l.ctx))
}

// keepAlive writes what no Send does: heartbeats, news of departures, and in the end the goodbye. The other side answers
// that by closing the connection. Closing it from here could reset it, and lose what is still on the way.
func (t *transport) keepAlive(l *link) {
	heartbeat := time.NewTicker(liveness.HeartbeatInterval(t.Timeout))
	defer heartbeat.Stop()
	for told := 0; ; {
		for _, d := range t.news(told) {
			_ = l.write(l.ctx, departureFrame, nil, encode(d)) // the reader finds out what is wrong
			told++
		}
		select {
		case <-l.ctx.Done():
			return
		case <-t.ctx.Done():
			_ = l.write(l.ctx, goodbyeFrame, nil, nil)
			return
		case <-heartbeat.C:
		case <-l.wake:
		}
		_ = l.write(l.ctx, heartbeatFrame, nil, nil)
	}
}

// readControl handles a frame that is not a message.
func (t *transport) readControl(from int, kind frameKind, body []byte) error {
	switch {
	case kind == heartbeatFrame && len(body) == 0:
		return nil
	case kind == goodbyeFrame && len(body) == 0:
		return errGoodbye
	case kind == departureFrame:
		var d departure
		if err := decode(body, &d); err != nil {
			return err
		}
		return t.hearOf(d)
	case kind == rosterFrame && from == 0:
		var list roster
		if err := decode(body, &list); err != nil {
			return err
		}
		return t.takeRoster(list)
	}
	return errUnreadable
}
