package remote

import (
	"crypto/tls"
	"log/slog"
	"os"
	"time"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/option"
)

const (
	protocolVersion = 1

	chunkBytes      = 1 << 20
	maxMessageBytes = 16 << 20
	maxGraphBytes   = maxMessageBytes / 2 // a larger graph runs op by op
	maxGraphSize    = 1 << 22             // nodes times replicas
	maxParts        = 1 << 20             // the fields of a message
	maxReplicas     = 1 << 16
	maxAxes         = 64
	maxLanes        = 1024
	maxRefused      = 1 << 18 // lanes beyond those, which the client has yet to end
	maxLinks        = 1024
	keptGraphs      = 64

	// A lane waits for the worker after this many ops, or bytes of uploads.
	windowOps, windowBytes = 1000, 64 << 20

	minTimeout, maxTimeout = 50 * time.Millisecond, time.Hour
	// longestSilence is past every watch of ours, of which a link's takes twice the client's timeout.
	longestSilence = 3 * maxTimeout
)

type config struct {
	token       string
	tls         *tls.Config
	timeout     time.Duration
	logger      *slog.Logger
	memoryLimit int64
	maxClients  int
	hooks       *hooks // nil outside tests
}

type hooks struct {
	dialer    dialer                // in place of TCP
	editHello func(*protocol.Hello) // so as to pass for another release
}

// greeting returns the hello to send.
func (c *config) greeting(hello *protocol.Hello) *protocol.Hello {
	if c.hooks != nil && c.hooks.editHello != nil {
		c.hooks.editHello(hello)
	}
	return hello
}

// An Option configures a [Cluster] or a [Worker].
type Option func(*config)

// WithToken sets the secret that every call to a worker needs, from clients and other workers alike. The default is
// that in LOCKSTEP_TOKEN.
func WithToken(token string) Option { return func(c *config) { c.token = token } }

// WithTLS encrypts every connection. A worker also uses the configuration to call other workers, so it needs both its
// Certificates and the RootCAs that vouch for theirs. To demand client certificates, set ClientAuth and ClientCAs; the
// workers' own then need the clientAuth usage. A ServerName is demanded of every worker, in place of its address's host.
func WithTLS(configuration *tls.Config) Option {
	return func(c *config) { c.tls = configuration.Clone() }
}

// WithTimeout sets how long a client and its workers may be silent before each gives the other up. They send signs of
// life meanwhile, so slow ops do not count. It is the client's to choose, from 50 ms to an hour; the default is 10 s.
func WithTimeout(timeout time.Duration) Option { return func(c *config) { c.timeout = timeout } }

// WithLogger has a worker log the clients that come and go; by default it logs nothing. A cluster warns there of
// kernels that round differently; its default is [slog.Default].
func WithLogger(logger *slog.Logger) Option { return func(c *config) { c.logger = logger } }

// WithMemoryLimit sets the most bytes that all of a worker's clients may have on it. The default is half of the
// machine's memory. The values inside a traced call count only against the limit of its device, so set that too.
func WithMemoryLimit(bytes int64) Option { return func(c *config) { c.memoryLimit = bytes } }

// WithMaxClients sets how many clients a worker serves at once. The default is 64.
func WithMaxClients(clients int) Option { return func(c *config) { c.maxClients = clients } }

func newConfig(options []Option) (config, error) {
	c := config{token: os.Getenv("LOCKSTEP_TOKEN"), timeout: 10 * time.Second, memoryLimit: machine.Memory() / 2, maxClients: 64}
	option.Apply(&c, options)
	if c.timeout < minTimeout || c.timeout > maxTimeout || c.memoryLimit < 1 || c.maxClients < 1 {
		return c, invalid.Argument("the timeout is %v, the memory limit %d and the most clients %d; the first must be from %v to %v, and the others positive",
			c.timeout, c.memoryLimit, c.maxClients, minTimeout, maxTimeout)
	}
	return c, nil
}
