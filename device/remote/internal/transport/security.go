package transport

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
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

const tokenKey = "lockstep-token-bin"

func (c *Config) credentials() credentials.TransportCredentials {
	if c.TLS == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(c.TLS)
}

// CheckCertificates refuses a worker with which no handshake could succeed, and warns if only its peers' would fail.
func (c *Config) CheckCertificates(logger *slog.Logger) error {
	if c.TLS == nil || c.TLS.GetCertificate != nil || c.TLS.GetConfigForClient != nil {
		return nil
	}
	usable := slices.IndexFunc(c.TLS.Certificates, func(pair tls.Certificate) bool { return len(pair.Certificate) > 0 && pair.PrivateKey != nil })
	if usable < 0 {
		return invalid.Argument("the worker has TLS but no certificate; give its tls.Config Certificates, each with its key, or GetCertificate")
	}
	if c.TLS.ClientAuth >= tls.VerifyClientCertIfGiven && c.TLS.GetClientCertificate == nil && !servesClients(c.TLS.Certificates[usable]) {
		logger.Warn("the certificate lacks the clientAuth usage, so other workers that verify their clients will refuse this one's collectives")
	}
	return nil
}

// servesClients reports whether a client may present the certificate. One that names no usage has them all.
func servesClients(pair tls.Certificate) bool {
	leaf, err := x509.ParseCertificate(pair.Certificate[0])
	if err != nil {
		return false
	}
	usages := leaf.ExtKeyUsage
	return len(usages) == 0 || slices.Contains(usages, x509.ExtKeyUsageClientAuth) || slices.Contains(usages, x509.ExtKeyUsageAny)
}

// checkListener refuses to offer the machine to a network that has not been shut out.
func (c *Config) checkListener(address net.Addr) error {
	if tcp, ok := address.(*net.TCPAddr); ok && tcp.IP.IsLoopback() {
		return nil
	}
	if c.TLS == nil || c.Token == "" && c.TLS.ClientAuth != tls.RequireAndVerifyClientCert {
		return tensor.Errorf(tensor.PermissionDenied,
			"%v is not a loopback address, so the worker needs TLS, and either a token in LOCKSTEP_TOKEN or client certificates", address)
	}
	return nil
}

func (c *Config) authorize(ctx context.Context) error {
	if c.Token == "" {
		return nil
	}
	want, given := sha256.Sum256([]byte(c.Token)), sha256.Sum256([]byte(strings.Join(metadata.ValueFromIncomingContext(ctx, tokenKey), "")))
	if subtle.ConstantTimeCompare(want[:], given[:]) == 0 {
		return status.Error(codes.Unauthenticated, "the token is missing or wrong; set LOCKSTEP_TOKEN to the worker's")
	}
	return nil
}

func (c *Config) securityOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.Creds(c.credentials()),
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

// checkPeer keeps the token off the network in the clear. No worker would listen there without TLS anyway.
func (c *Config) checkPeer(_, address string, _ syscall.RawConn) error {
	remote, err := netip.ParseAddrPort(address)
	if c.TLS == nil && (err != nil || !remote.Addr().IsLoopback()) {
		return errors.New("it is not a loopback address, and so needs TLS")
	}
	return nil
}
