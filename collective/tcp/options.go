package tcp

import (
	"cmp"
	"crypto/tls"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/lockstep/lockstep/collective/tcp/internal/rendezvous"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

const (
	maxSize    = 1 << 16 // that of a group
	maxJobName = 256

	minTimeout, maxTimeout = 10 * time.Millisecond, 24 * time.Hour
)

// An Option configures [Join].
type Option func(*settings)

type settings struct {
	byHand               *rendezvous.Place
	job, token           string
	tls                  *tls.Config
	timeout, joinTimeout time.Duration
}

// WithRendezvous gives this process's rank and the job's size by hand, and overrides the environment. Rank 0 listens at
// the address, HOST:PORT, and the other ranks connect to it there.
func WithRendezvous(address string, rank, size int) Option {
	return func(s *settings) { s.byHand = &rendezvous.Place{Address: address, Rank: rank, Size: size} }
}

// WithJob names the job, so that a process of another is refused. The default is LOCKSTEP_JOB, or else the launcher's name
// for it.
func WithJob(name string) Option { return func(s *settings) { s.job = name } }

// WithToken sets the secret that all ranks must have. The default is LOCKSTEP_TOKEN. It is never sent. Off loopback and
// without [WithTLS], the ranks derive their TLS key from it, so it must be random and at least 32 bytes long.
func WithToken(token string) Option { return func(s *settings) { s.token = token } }

// WithTLS has the ranks use certificates of your own, with TLS 1.3. Each is both a server and a client under config. Off
// loopback they need a token too, unless config requires and verifies client certificates.
//
// Rank 0's certificate must name the host at which the others call it. That of any other rank must have a DNS name, or
// else name the rank's IP address. If config has a ServerName, every certificate must name that instead.
func WithTLS(config *tls.Config) Option { return func(s *settings) { s.tls = config } }

// WithTimeout sets how long a rank may be silent before it counts as lost. All ranks must give the same timeout. The
// default is 30 seconds. A busy rank still sends heartbeats, so a long step does not time out.
func WithTimeout(timeout time.Duration) Option { return func(s *settings) { s.timeout = timeout } }

// WithJoinTimeout sets how long [Join] waits for the other ranks. The default is 10 minutes.
func WithJoinTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.joinTimeout = timeout }
}

// A config is what one rank knows before it joins.
type config struct {
	identity
	security    security
	joinTimeout time.Duration

	host, port string // of rank 0, as far as they are known; the host is an IP address if it is a loopback one
	store      string // HOST:PORT of torchrun's store, if rank 0's address is to go through that
}

func configure(options []Option) (config, error) {
	s := settings{token: os.Getenv("LOCKSTEP_TOKEN"), timeout: 30 * time.Second, joinTimeout: 10 * time.Minute}
	option.Apply(&s, options)
	r, err := s.place()
	if err != nil {
		return config{}, err
	}
	c := config{
		identity:    identity{Job: cmp.Or(s.job, r.Job), Attempt: r.Attempt, Rank: r.Rank, Size: r.Size, Timeout: s.timeout},
		joinTimeout: s.joinTimeout,
	}
	if err := c.check(); err != nil || c.Size == 1 {
		return c, err
	}
	c.host, c.port, err = splitAddress(r.Address)
	if err != nil {
		return c, err
	}
	if r.AgentStore {
		c.store, c.port = r.Address, "0"
	}
	if c.host == "localhost" || r.OneMachine && s.tls == nil { // a certificate names the launcher's host
		c.host = "127.0.0.1"
	}
	c.security, err = newSecurity(s.token, s.tls, c.host)
	return c, err
}

func (s *settings) place() (rendezvous.Place, error) {
	if s.byHand == nil {
		return rendezvous.Find()
	}
	s.byHand.Job = os.Getenv("LOCKSTEP_JOB")
	return *s.byHand, nil
}

func (c *config) check() error {
	switch {
	case c.Size < 1 || c.Size > maxSize:
		return invalid.Argument("the job's size is %d, but must be from 1 to %d", c.Size, maxSize)
	case c.Rank < 0 || c.Rank >= c.Size:
		return invalid.Argument("the rank is %d, but in a job of size %d must be from 0 to %d", c.Rank, c.Size, c.Size-1)
	case len(c.Job) > maxJobName:
		return invalid.Argument("the job's name has %d bytes, but may have at most %d", len(c.Job), maxJobName)
	case c.Timeout < minTimeout || c.Timeout > maxTimeout:
		return invalid.Argument("the timeout is %v, but must be from %v to %v", c.Timeout, minTimeout, maxTimeout)
	case c.joinTimeout <= 0:
		return invalid.Argument("the time to wait for the other ranks is %v, but must be above 0", c.joinTimeout)
	}
	return nil
}

func splitAddress(address string) (host, port string, err error) {
	host, port, err = net.SplitHostPort(address)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if err != nil || portErr != nil || number == 0 || host == "" {
		return "", "", invalid.Argument("rank 0's address is %q, but must be HOST:PORT, with a port from 1 to 65535", address)
	}
	return host, port, nil
}

// isLoopback does not resolve a name, since many machines resolve their own to loopback, and all ranks must decide alike.
func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback()
}
