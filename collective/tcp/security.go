package tcp

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"math/big"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// minToken is the least length of a token that guards a network. Anyone who sees the public key that is derived from it,
// or who is called in a rank's place, can try tokens at leisure.
const minToken = 32

const tokenRemedy = "set LOCKSTEP_TOKEN everywhere to one secret from `openssl rand -hex 32`"

var errWrongToken = tensor.Errorf(tensor.Unauthenticated, "the two have different tokens; set LOCKSTEP_TOKEN to the same secret everywhere")

// A protection is what a connection runs over.
type protection byte

const (
	plainTCP protection = iota
	tokenTLS
	certificateTLS
)

func (p protection) String() string {
	switch p {
	case plainTCP:
		return "plain TCP on loopback"
	case tokenTLS:
		return "TLS with a key from the token"
	case certificateTLS:
		return "TLS with certificates"
	}
	return "an unknown protection"
}

// A security says how a rank proves that it belongs to the job, and what it demands of the others. It never changes.
type security struct {
	protection protection
	token      string      // may be empty
	tls        *tls.Config // nil for plainTCP
}

// newSecurity refuses to offer a rank to a network that has not been shut out. host is that of rank 0.
func newSecurity(token string, config *tls.Config, host string) (security, error) {
	switch {
	case config != nil:
		return withCertificates(token, config, host)
	case isLoopback(host):
		return security{protection: plainTCP, token: token}, nil
	case token == "":
		return security{}, tensor.Errorf(tensor.PermissionDenied, "rank 0's host %s is not a loopback address, so the ranks need TLS; %s", host, tokenRemedy)
	}
	return fromToken(token)
}

func withCertificates(token string, config *tls.Config, host string) (security, error) {
	if len(config.Certificates) == 0 && config.GetCertificate == nil && config.GetConfigForClient == nil {
		return security{}, invalid.Argument("the rank has TLS but no certificate; give its tls.Config Certificates or GetCertificate")
	}
	verifiesBoth := config.ClientAuth == tls.RequireAndVerifyClientCert && config.ClientCAs != nil
	if len(token) < minToken && !verifiesBoth && !isLoopback(host) {
		return security{}, tensor.Errorf(tensor.PermissionDenied,
			"rank 0's host %s is not a loopback address, so besides TLS the ranks need client certificates from an authority of yours, or a token of %d bytes; %s", host, minToken, tokenRemedy)
	}
	config = config.Clone()
	config.MinVersion = tls.VersionTLS13
	config.DynamicRecordSizingDisabled = true // a message is of no use until it is whole
	return security{certificateTLS, token, config}, nil
}

// fromToken gives every rank the same key, and has each accept only that.
func fromToken(token string) (security, error) {
	if len(token) < minToken {
		return security{}, invalid.Argument("the token has %d bytes, but needs %d for the ranks to derive their TLS key from it; %s", len(token), minToken, tokenRemedy)
	}
	seed, err := hkdf.Key(sha256.New, []byte(token), nil, "lockstep ranks: TLS key", ed25519.SeedSize)
	if err != nil {
		return security{}, tensor.Errorf(tensor.Internal, "deriving a key from the token: %w", err)
	}
	key := ed25519.NewKeyFromSeed(seed)
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return security{}, tensor.Errorf(tensor.Internal, "making a certificate from the token: %w", err)
	}
	return security{tokenTLS, token, &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // there is no authority or name to verify; TLS proves that the peer has the key below
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errWrongToken
			}
			return nil
		},
	}}, nil
}

// certifiedName returns a DNS name by which the others can verify this rank, if its certificate has one.
func (s *security) certifiedName() string {
	if s.protection != certificateTLS || len(s.tls.Certificates) == 0 || len(s.tls.Certificates[0].Certificate) == 0 {
		return ""
	}
	leaf, err := x509.ParseCertificate(s.tls.Certificates[0].Certificate[0])
	if err != nil || len(leaf.DNSNames) == 0 {
		return ""
	}
	return leaf.DNSNames[0]
}

// proof shows that one side of one connection has the token. The transcript is what makes that connection unique.
func (s *security) proof(side string, transcript []byte) []byte {
	mac := hmac.New(sha256.New, []byte(s.token))
	mac.Write([]byte("lockstep ranks: " + side))
	mac.Write(transcript)
	return mac.Sum(nil)
}
