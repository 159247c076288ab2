package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/device/remote"
)

// tlsFlags are the same for a worker, its clients, and ranks.
type tlsFlags struct {
	certificate, key, authority string
	verifyClients               bool
}

func (f *tlsFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.certificate, "tls-cert", "", "PEM `file` of this process's certificate")
	cmd.Flags().StringVar(&f.key, "tls-key", "", "PEM `file` of that certificate's key")
	cmd.Flags().StringVar(&f.authority, "tls-ca", "", "PEM `file` of the authorities to trust, or \"system\" for the machine's")
	cmd.Flags().BoolVar(&f.verifyClients, "tls-verify-clients", false, "demand a certificate of each process that calls this one, which --tls-ca vouches for")
}

func (f *tlsFlags) options() ([]remote.Option, error) {
	config, err := f.config()
	if config == nil {
		return nil, err
	}
	return []remote.Option{remote.WithTLS(config)}, nil
}

// config returns nil if no flag is given.
func (f *tlsFlags) config() (*tls.Config, error) {
	if *f == (tlsFlags{}) {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS13}
	if f.certificate != "" || f.key != "" {
		pair, err := tls.LoadX509KeyPair(f.certificate, f.key)
		if err != nil {
			return nil, fmt.Errorf("--tls-cert and --tls-key must be the PEM files of one certificate: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if f.authority != "" && f.authority != "system" {
		text, err := os.ReadFile(f.authority)
		if config.RootCAs = x509.NewCertPool(); err != nil || !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("--tls-ca must be a PEM file of certificates: %w", cmp.Or(err, fmt.Errorf("%q has none", f.authority)))
		}
	}
	if f.verifyClients {
		if config.RootCAs == nil {
			return nil, errors.New("--tls-verify-clients needs a file as --tls-ca, or anyone with a public certificate could be a client")
		}
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, config.RootCAs
	}
	return config, nil
}
