package remote

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

const (
	tokenKey = "lockstep-token-bin"
	// flowWindow lets a large tensor fill a fast link from the start.
	flowWindow = 8 << 20
	// socketBuffer takes a collective's message in one system call.
	socketBuffer = 512 << 10
)

func (c *config) credentials() credentials.TransportCredentials {
	if c.tls == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(c.tls)
}

// checkListener refuses to offer the machine to a network that has not been shut out.
func (c *config) checkListener(address net.Addr) error {
	if tcp, ok := address.(*net.TCPAddr); ok && tcp.IP.IsLoopback() {
		return nil
	}
	if c.tls == nil || c.token == "" && c.tls.ClientAuth != tls.RequireAndVerifyClientCert {
		return tensor.Errorf(tensor.PermissionDenied,
			"%v is not a loopback address, so the worker needs TLS, and either a token in LOCKSTEP_TOKEN or client certificates", address)
	}
	return nil
}

func (c *config) authorize(ctx context.Context) error {
	if c.token == "" {
		return nil
	}
	want, given := sha256.Sum256([]byte(c.token)), sha256.Sum256([]byte(strings.Join(metadata.ValueFromIncomingContext(ctx, tokenKey), "")))
	if subtle.ConstantTimeCompare(want[:], given[:]) == 0 {
		return status.Error(codes.Unauthenticated, "the token is missing or wrong; set LOCKSTEP_TOKEN to the worker's")
	}
	return nil
}

func (c *config) serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.Creds(c.credentials()), grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxConcurrentStreams(16), grpc.WaitForHandlers(true),
		grpc.InitialWindowSize(flowWindow), grpc.InitialConnWindowSize(flowWindow), grpc.ConnectionTimeout(c.timeout),
		grpc.ReadBufferSize(socketBuffer), grpc.WriteBufferSize(socketBuffer), grpc.ForceServerCodecV2(framing{}),
		grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			if err := c.authorize(ctx); err != nil {
				return nil, err
			}
			return handle(ctx, request)
		}),
		grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			if err := c.authorize(stream.Context()); err != nil {
				return err
			}
			return handle(server, stream)
		}),
	}
}

// dial returns a connection, and a context for its calls that carries the token.
func (c *config) dial(ctx context.Context, address string) (context.Context, *grpc.ClientConn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, nil, invalid.Argument("%q is not an address; write HOST:PORT, or [::1]:PORT for IPv6", address)
	}
	connection, err := grpc.NewClient("passthrough:///worker", grpc.WithAuthority(address), grpc.WithTransportCredentials(c.credentials()),
		grpc.WithInitialWindowSize(flowWindow), grpc.WithInitialConnWindowSize(flowWindow), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes), grpc.ForceCodecV2(framing{})),
		grpc.WithReadBufferSize(socketBuffer), grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return (&net.Dialer{Control: c.checkPeer}).DialContext(ctx, "tcp", address)
		}))
	return metadata.AppendToOutgoingContext(ctx, tokenKey, c.token), connection, err
}

// checkPeer keeps the token off the network in the clear. No worker would listen there without TLS anyway.
func (c *config) checkPeer(_, address string, _ syscall.RawConn) error {
	if peer, err := netip.ParseAddrPort(address); c.tls == nil && (err != nil || !peer.Addr().IsLoopback()) {
		return errors.New("it is not a loopback address, and so needs TLS")
	}
	return nil
}

// fromStatus gives an error of gRPC's one of our codes, which are the same.
func fromStatus(err error) error {
	if errors.Is(err, io.EOF) {
		return tensor.Errorf(tensor.Unavailable, "it has ended the session")
	}
	if s, ok := status.FromError(err); ok && err != nil {
		return tensor.Errorf(tensor.Code(s.Code()), "%s", s.Message())
	}
	return err
}

func toStatus(err error) error {
	if err == nil {
		return nil
	}
	return status.Error(codes.Code(tensor.CodeOf(err)), err.Error())
}
