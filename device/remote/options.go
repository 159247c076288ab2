package remote

import (
	"crypto/tls"
	"log/slog"
	"os"
	"time"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/device/remote/internal/worker"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/option"
)

type config struct {
	transport   transport.Config
	logger      *slog.Logger
	startupWait time.Duration
	memoryLimit int64
	maxClients  int
	editHello   func(*protocol.Hello) // nil outside tests
}

// An Option configures a [Cluster] or a [Worker].
type Option func(*config)

// WithToken sets the secret that every call to a worker needs, from clients and other workers alike. The default is
// that in LOCKSTEP_TOKEN.
func WithToken(token string) Option { return func(c *config) { c.transport.Token = token } }

// WithTLS encrypts every connection. A worker also uses the configuration to call other workers, so it needs both its
// Certificates and the RootCAs that vouch for theirs. To demand client certificates, set ClientAuth and ClientCAs; the
// workers' own then need the clientAuth usage. A ServerName is demanded of every worker, in place of its address's host.
func WithTLS(configuration *tls.Config) Option {
	return func(c *config) { c.transport.TLS = configuration.Clone() }
}

// WithTimeout sets how long a client and its workers may be silent before each gives the other up. They send signs of
// life meanwhile, so slow ops do not count. It is the client's to choose, from 50 ms to an hour; the default is 10 s.
func WithTimeout(timeout time.Duration) Option {
	return func(c *config) { c.transport.Timeout = timeout }
}

// WithStartupWait sets how long [Connect] and [Cluster.Update] keep retrying workers that cannot be reached yet. Use it
// where machines start in any order, and their names may not resolve at first. By default each worker is tried once.
func WithStartupWait(wait time.Duration) Option { return func(c *config) { c.startupWait = wait } }

// WithLogger has a worker log the clients that come and go; by default it logs nothing. A cluster warns there of
// kernels that round differently, and says which workers it is waiting for; its default is [slog.Default].
func WithLogger(logger *slog.Logger) Option { return func(c *config) { c.logger = logger } }

// WithMemoryLimit sets the most bytes that all of a worker's clients may have on it. The default is half of the
// machine's memory. The values inside a traced call count only against the limit of its device, so set that too.
func WithMemoryLimit(bytes int64) Option { return func(c *config) { c.memoryLimit = bytes } }

// WithMaxClients sets how many clients a worker serves at once. The default is 64.
func WithMaxClients(clients int) Option { return func(c *config) { c.maxClients = clients } }

func newConfig(options []Option) (config, error) {
	c := config{
		transport:   transport.Config{Token: os.Getenv("LOCKSTEP_TOKEN"), Timeout: 10 * time.Second},
		memoryLimit: machine.Memory() / 2,
		maxClients:  64,
	}
	option.Apply(&c, options)
	if c.transport.Timeout < wire.MinTimeout || c.transport.Timeout > wire.MaxTimeout || c.memoryLimit < 1 || c.maxClients < 1 {
		return c, invalid.Argument("the timeout is %v, the memory limit %d and the most clients %d; the first must be from %v to %v, and the others positive",
			c.transport.Timeout, c.memoryLimit, c.maxClients, wire.MinTimeout, wire.MaxTimeout)
	}
	if c.startupWait < 0 {
		return c, invalid.Argument("WithStartupWait was given %v; give 0 or more", c.startupWait)
	}
	return c, nil
}

func (c *config) forWorker() worker.Config {
	return worker.Config{Transport: c.transport, Logger: c.logger, MemoryLimit: c.memoryLimit, MaxClients: c.maxClients, EditHello: c.editHello}
}
