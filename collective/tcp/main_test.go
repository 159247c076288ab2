package tcp

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var longToken = strings.Repeat("secret", 6)

// A setup changes what configure has found, for what no option can ask for.
type setup func(*config)

// asIfOffLoopback has a rank derive its TLS from the token, without a port that the network could reach.
func asIfOffLoopback(token string) setup {
	return func(c *config) { c.security = kit.Must(newSecurity(token, nil, "example.com")) }
}

func withOptions(options ...Option) setup {
	return func(c *config) {
		place := WithRendezvous(net.JoinHostPort(c.host, c.port), c.Rank, c.Size)
		*c = kit.Must(configure(slices.Concat(patient, []Option{place}, options)))
	}
}

// patient makes the timeouts only a guard against hangs.
var patient = []Option{WithTimeout(5 * time.Minute), WithJoinTimeout(5 * time.Minute), WithToken("")}

// certified returns a config under which only the holders of one new certificate accept each other.
func certified(t *testing.T, hosts ...string) *tls.Config {
	pair := kit.Must(tls.LoadX509KeyPair(kit.Certificate(t, hosts...)))
	pool := x509.NewCertPool()
	pool.AddCert(pair.Leaf)
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
}

func hostIn(address string) string {
	host, _, _ := net.SplitHostPort(address)
	return host
}

// start joins in the background, and returns a function that waits for the outcome. The end of the test closes the transport.
func start(t *testing.T, address string, rank, size int, setups ...setup) func() (*transport, error) {
	c := kit.Must(configure(append(slices.Clone(patient), WithRendezvous(address, rank, size))))
	for _, change := range setups {
		change(&c)
	}
	var joining sync.WaitGroup
	var joined collective.Transport
	var err error
	joining.Go(func() { joined, err = join(t.Context(), c, nil) })
	t.Cleanup(func() {
		joining.Wait()
		if err == nil {
			kit.OK(t, joined.Close())
		}
	})
	return func() (*transport, error) {
		joining.Wait()
		own, _ := joined.(*transport)
		return own, err
	}
}

// joinAll starts the ranks from the last to the first.
func joinAll(t *testing.T, address string, size int, setups ...setup) []*transport {
	waits := make([]func() (*transport, error), size)
	for rank := size - 1; rank >= 0; rank-- {
		waits[rank] = start(t, address, rank, size, setups...)
	}
	var all []*transport
	for _, wait := range waits {
		all = append(all, kit.Must(wait()))
	}
	return all
}

func public(all []*transport) (transports []collective.Transport) {
	for _, t := range all {
		transports = append(transports, t)
	}
	return transports
}

func (t *transport) linksTo(rank int) []*link {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.peers[rank].links)
}

// kill does to the others what the death of a rank's process would.
func (t *transport) kill() {
	t.mu.Lock()
	for rank := range t.peers {
		for _, l := range t.peers[rank].links {
			l.end(errors.New("killed"))
		}
	}
	t.stop()
	t.mu.Unlock()
	_ = t.Close()
}

func receive(ctx context.Context, t collective.Transport) (from int, message string, err error) {
	buffer := ccl.NewFrame(collective.MaxMessage)
	defer buffer.Release()
	from, size, err := t.Receive(ctx, buffer.Bytes)
	return from, string(buffer.Bytes[:size]), err
}

func passOne(t *testing.T, from, to collective.Transport) {
	t.Helper()
	kit.OK(t, from.Send(t.Context(), to.Rank(), []byte("he"), []byte("llo")))
	sender, message, err := receive(t.Context(), to)
	kit.OK(t, err)
	kit.Equal(t, []any{sender, message}, []any{from.Rank(), "hello"})
}
