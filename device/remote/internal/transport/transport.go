package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"math"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"

	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// flowControlWindow lets a large tensor fill a fast link from the start.
	flowControlWindow = 8 << 20
	// socketBuffer takes a collective's message in one system call.
	socketBuffer = 512 << 10

	// longestSilence is past every watch of ours, of which a link's takes twice the client's timeout.
	longestSilence = 3 * wire.MaxTimeout
	// maxIdle closes a connection that has no stream, and so no watch of ours.
	maxIdle = 5 * time.Minute
	// RedialInterval is the least time between two calls to a worker that is out of reach.
	RedialInterval = 100 * time.Millisecond
)

// A Config says how one side reaches the others, and lets them in. It does not change once it is in use.
type Config struct {
	Token   string
	TLS     *tls.Config   // nil for none, which confines the side to loopback
	Timeout time.Duration // for silence in a client, and for a handshake in a worker
	Dialer  Dialer        // in place of TCP; nil outside tests
}

// A Dialer opens a connection to an address.
type Dialer func(ctx context.Context, address string) (net.Conn, error)

// Listen listens on a TCP address, unless that would be unsafe.
func (c *Config) Listen(address string) (net.Listener, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, invalid.Argument("cannot listen on %q (%w); write HOST:PORT", address, err)
	}
	if err := c.checkListener(resolved); err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, tensor.Errorf(tensor.Unavailable, "%w; choose another address, or port 0 for any that is free", err)
	}
	return noTimeoutListener{listener}, nil
}

// NewServer returns a server with no services, which checks the token of every call.
func (c *Config) NewServer() *grpc.Server {
	return grpc.NewServer(append(c.securityOptions(),
		grpc.MaxRecvMsgSize(wire.MaxMessageBytes), grpc.MaxConcurrentStreams(16), grpc.WaitForHandlers(true),
		grpc.InitialWindowSize(flowControlWindow), grpc.InitialConnWindowSize(flowControlWindow), grpc.ConnectionTimeout(c.Timeout),
		grpc.ReadBufferSize(socketBuffer), grpc.WriteBufferSize(socketBuffer), grpc.ForceServerCodecV2(codec{}),
		// With any finite Time, gRPC has TCP give up after 20 seconds.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: math.MaxInt64, MaxConnectionIdle: maxIdle}),
	)...)
}

// Dial returns a connection, and a context for its calls that carries the token. The caller must watch for silence.
func (c *Config) Dial(ctx context.Context, address string) (context.Context, *grpc.ClientConn, error) {
	return c.dial(ctx, address, c.open)
}

// DialPeer is Dial for a link between workers. That is made in the middle of a job, and so has to wait out an outage.
func (c *Config) DialPeer(ctx context.Context, address string) (context.Context, *grpc.ClientConn, error) {
	return c.dial(ctx, address, c.openRetrying)
}

func (c *Config) dial(ctx context.Context, address string, open Dialer) (context.Context, *grpc.ClientConn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, nil, invalid.Argument("%q is not an address; write HOST:PORT, or [::1]:PORT for IPv6", address)
	}
	authority := address // the name that gRPC demands of the certificate
	if c.TLS != nil {
		authority = cmp.Or(c.TLS.ServerName, address)
	}
	connection, err := grpc.NewClient("passthrough:///worker", grpc.WithAuthority(authority), grpc.WithTransportCredentials(c.credentials()),
		grpc.WithInitialWindowSize(flowControlWindow), grpc.WithInitialConnWindowSize(flowControlWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(wire.MaxMessageBytes), grpc.ForceCodecV2(codec{})),
		grpc.WithReadBufferSize(socketBuffer), grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: longestSilence}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return open(ctx, address) }))
	return metadata.AppendToOutgoingContext(ctx, tokenKey, c.Token), connection, err
}
