package remote_test

import (
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// trusting returns a configuration that presents the certificate, and demands it of servers and clients.
func trusting(certificate, key string) *tls.Config {
	pair, trusted := kit.Must(tls.LoadX509KeyPair(certificate, key)), x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert}
}

func TestAServerNameTakesThePlaceOfTheAddress(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"workers.test", "10.1.2.3", "fd00::1"} {
		config := trusting(kit.Certificate(t, name))
		config.ServerName = name
		addresses := append(listen(t, cpu.New(0), remote.WithTLS(config)), listen(t, cpu.New(0), remote.WithTLS(config))...)
		d := kit.Over(t, connect(t, addresses, remote.WithTLS(config)).Replicas(2)...)
		kit.Run(t, d, func(s scope) { kit.Is(t, parallel.Sum(s, parallel.Pack(s, 1, 2)), 3) })
		config.ServerName = "others.test"
		kit.Error(t, tryConnect(t, addresses, remote.WithTLS(config)), tensor.Unavailable, "certificate", "others.test")
	}
}

func TestAWorkerWithTLSNeedsACertificate(t *testing.T) {
	t.Parallel()
	pair := trusting(kit.Certificate(t)).Certificates[0]
	for _, certificates := range [][]tls.Certificate{nil, {{}}, {{Certificate: pair.Certificate}}} {
		worker, err := remote.Listen("", cpu.Devices(1), remote.WithTLS(&tls.Config{Certificates: certificates}))
		kit.Error(t, err, tensor.InvalidArgument, "no certificate")
		if err == nil {
			kit.OK(t, worker.Close())
		}
	}
	listen(t, cpu.New(0), remote.WithTLS(&tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &pair, nil }}))
}

func TestAWorkerWarnsOfACertificateThatItsPeersWouldRefuse(t *testing.T) {
	t.Parallel()
	for warnings, usages := range [][]x509.ExtKeyUsage{{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}, {x509.ExtKeyUsageServerAuth}} {
		var log strings.Builder
		config := trusting(kit.CertificateFor(t, usages, "127.0.0.1"))
		listen(t, cpu.New(0), remote.WithTLS(config), remote.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		kit.Equal(t, strings.Count(log.String(), "clientAuth"), warnings)
	}
}
