package transport

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/liveness"
)

// open makes one attempt to connect.
func (c *Config) open(ctx context.Context, address string) (net.Conn, error) {
	if c.Dialer != nil {
		return c.Dialer(ctx, address)
	}
	conn, err := (&net.Dialer{Control: c.checkPeer}).DialContext(ctx, "tcp", address)
	if err == nil {
		disableTCPTimeouts(conn)
	}
	return conn, err
}

// openRetrying is open for as long as the network, and not the peer, refuses.
func (c *Config) openRetrying(ctx context.Context, address string) (net.Conn, error) {
	for {
		conn, err := c.open(ctx, address)
		if !errors.Is(err, syscall.EHOSTUNREACH) && !errors.Is(err, syscall.ENETUNREACH) && !errors.Is(err, syscall.ETIMEDOUT) {
			return conn, err
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(RedialInterval):
		}
	}
}

// A noTimeoutListener calls disableTCPTimeouts on each connection that it accepts.
type noTimeoutListener struct{ net.Listener }

func (l noTimeoutListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		disableTCPTimeouts(conn)
	}
	return conn, err
}

// disableTCPTimeouts leaves it to the client's timeout when a silent peer is given up.
func disableTCPTimeouts(conn net.Conn) {
	liveness.DisableTCPTimeouts(conn, longestSilence)
}
