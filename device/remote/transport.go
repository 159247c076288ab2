package remote

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"

	"github.com/lockstep/lockstep/internal/invalid"
)

const (
	// flowWindow lets a large tensor fill a fast link from the start.
	flowWindow = 8 << 20
	// socketBuffer takes a collective's message in one system call.
	socketBuffer = 512 << 10

	// maxPulse bounds the time between signs of life, which an outage adds to its own length.
	maxPulse = 2500 * time.Millisecond
	// maxIdle closes a connection that has no stream, and so no watch of ours.
	maxIdle = 5 * time.Minute
	// redialInterval is the least time between two calls to a worker that is out of reach.
	redialInterval = 100 * time.Millisecond
)

// A dialer opens a connection to an address.
type dialer func(ctx context.Context, address string) (net.Conn, error)

func (c *config) serverOptions() []grpc.ServerOption {
	return append(c.securityOptions(),
		grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxConcurrentStreams(16), grpc.WaitForHandlers(true),
		grpc.InitialWindowSize(flowWindow), grpc.InitialConnWindowSize(flowWindow), grpc.ConnectionTimeout(c.timeout),
		grpc.ReadBufferSize(socketBuffer), grpc.WriteBufferSize(socketBuffer), grpc.ForceServerCodecV2(framing{}),
		// With any finite Time, gRPC has TCP give up after 20 seconds.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: math.MaxInt64, MaxConnectionIdle: maxIdle}),
	)
}

// dial returns a connection, and a context for its calls that carries the token. The caller must watch for silence.
func (c *config) dial(ctx context.Context, address string, open dialer) (context.Context, *grpc.ClientConn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, nil, invalid.Argument("%q is not an address; write HOST:PORT, or [::1]:PORT for IPv6", address)
	}
	authority := address // the name that gRPC demands of the certificate
	if c.tls != nil {
		authority = cmp.Or(c.tls.ServerName, address)
	}
	connection, err := grpc.NewClient("passthrough:///worker", grpc.WithAuthority(authority), grpc.WithTransportCredentials(c.credentials()),
		grpc.WithInitialWindowSize(flowWindow), grpc.WithInitialConnWindowSize(flowWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes), grpc.ForceCodecV2(framing{})),
		grpc.WithReadBufferSize(socketBuffer), grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: longestSilence}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return open(ctx, address) }))
	return metadata.AppendToOutgoingContext(ctx, tokenKey, c.token), connection, err
}

// open is the dialer of a client.
func (c *config) open(ctx context.Context, address string) (net.Conn, error) {
	if c.hooks != nil && c.hooks.dialer != nil {
		return c.hooks.dialer(ctx, address)
	}
	conn, err := (&net.Dialer{Control: c.checkPeer}).DialContext(ctx, "tcp", address)
	if err == nil {
		outlastOutages(conn)
	}
	return conn, err
}

// openPatiently is the dialer of a link, which is made in the middle of a job, and so has to wait out an outage.
func (c *config) openPatiently(ctx context.Context, address string) (net.Conn, error) {
	for {
		conn, err := c.open(ctx, address)
		if !errors.Is(err, syscall.EHOSTUNREACH) && !errors.Is(err, syscall.ENETUNREACH) && !errors.Is(err, syscall.ETIMEDOUT) {
			return conn, err
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(redialInterval):
		}
	}
}

// A patientListener accepts connections that outlast outages.
type patientListener struct{ net.Listener }

func (l patientListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		outlastOutages(conn)
	}
	return conn, err
}

// outlastOutages leaves it to the client's timeout when a silent peer is given up. Where the system refuses an option,
// its own limit applies.
func outlastOutages(conn net.Conn) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	_ = tcp.SetKeepAlive(false)
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(keepRetransmitting)
	}
}
