package tcp

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

var errClosed = tensor.Errorf(tensor.FailedPrecondition, "the transport is closed")

// A transport is one rank's end of a job.
type transport struct {
	*ccl.Inbound

	// These do not change once the transport accepts calls.
	config
	listener *net.TCPListener // nil in a job of one rank
	changed  chan struct{}    // holds at most one signal, for Join

	// A goroutine is added to running by Join, by another of them, or under mu while ctx lasts. stop is called under mu, so
	// none starts once Close waits.
	ctx     context.Context // ends with Close
	stop    context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex // guards the fields below and each peer; nothing waits while it is held
	peers      []peer     // by rank; the slice itself never changes
	hub        int        // the lowest rank that has not departed
	departures []departure
	callers    []*link // whose handshakes are not over, oldest first

	// These are for Join.
	roster   *roster   // nil until rank 0 has sent it
	deadline time.Time // in rank 0, the earliest of those of the ranks that have come
	mishap   error     // in rank 0, the latest thing that may have kept a rank from coming
}

func newTransport(c config) *transport {
	t := &transport{Inbound: ccl.NewInbound(), config: c, changed: make(chan struct{}, 1), peers: make([]peer, c.Size)}
	t.ctx, t.stop = context.WithCancel(context.Background())
	t.deadline = time.Now().Add(c.joinTimeout)
	for rank := range t.peers {
		t.peers[rank].settled = make(chan struct{})
	}
	return t
}

func (t *transport) Rank() int { return t.identity.Rank }
func (t *transport) Size() int { return t.identity.Size }

// Close returns once each rank that this one is connected to has read all that was sent to it, or is lost.
func (t *transport) Close() error {
	t.mu.Lock()
	t.stop()
	t.mu.Unlock()
	t.Fail(errClosed)
	if t.listener != nil {
		_ = t.listener.Close()
	}
	t.running.Wait()
	return nil
}

// listen takes a port on loopback if that is where the job is. Otherwise it takes one on every interface, since the name
// by which the others know this machine may lead elsewhere from here.
func (t *transport) listen(port string) error {
	var host string
	if isLoopback(t.host) {
		host = t.host
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return tensor.Errorf(tensor.Unavailable,
			"rank %d cannot listen (%w); see that no other process has its rank, or choose another port with LOCKSTEP_ADDRESS", t.Rank(), err)
	}
	t.listener = listener.(*net.TCPListener)
	return nil
}

func (t *transport) listeningPort() int { return t.listener.Addr().(*net.TCPAddr).Port }

// pause waits between two tries, and reports whether ctx allows another.
func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// backoff returns the pause after some failed tries. It starts short, since ranks mostly start together.
func backoff(tries int) time.Duration { return 5 * time.Millisecond << min(tries, 6) }
