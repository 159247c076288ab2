package remote_test

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// A network connects hosts in memory, so that its tests can run on a fake clock.
type network struct {
	t     *testing.T
	mu    sync.Mutex
	hosts map[string]*host // by address
}

// A host is the client's machine or a worker's.
type host struct {
	network *network
	address string
	worker  *remote.Worker
	bytes   atomic.Int64 // both ways, on the connections that were made to it

	// The network's mutex guards these.
	listener *pipeListener
	outage   chan struct{} // closed when that is over
}

// onNetwork runs a test on a fake clock. It cannot be parallel: any step in the process may free the old values of
// another's variables, and would then use channels from outside their bubble.
func onNetwork(t *testing.T, test func(*testing.T, *network)) {
	synctest.Test(t, func(t *testing.T) { test(t, &network{t: t, hosts: map[string]*host{}}) })
}

func (n *network) host(name string) *host {
	n.mu.Lock()
	defer n.mu.Unlock()
	address := name + ":7000"
	if n.hosts[address] == nil {
		n.hosts[address] = &host{network: n, address: address}
	}
	return n.hosts[address]
}

// start starts or restarts a worker with one CPU device.
func (n *network) start(name string, options ...remote.Option) *host {
	return n.serve(name, cpu.New(0), options...)
}

func (n *network) serve(name string, d device, options ...remote.Option) *host {
	h := n.host(name)
	worker := kit.Must(remote.ListenOn(h.listen(), []device{d}, append(options, remote.WithDialer(h.dial))...))
	n.t.Cleanup(func() { kit.OK(n.t, worker.Close()) })
	h.worker = worker
	return h
}

func (n *network) connect(hosts []*host, options ...remote.Option) *remote.Cluster {
	cluster, err := remote.Connect(n.t.Context(), jobOf(hosts...), append(options, remote.WithDialer(n.host("client").dial))...)
	kit.OK(n.t, err)
	n.t.Cleanup(func() { kit.OK(n.t, cluster.Close()) })
	return cluster
}

func jobOf(hosts ...*host) remote.Jobs {
	var addresses []string
	for _, h := range hosts {
		addresses = append(addresses, h.address)
	}
	return remote.Jobs{"worker": addresses}
}

func (h *host) listen() net.Listener {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.listener = newPipeListener()
	return h.listener
}

func (h *host) kill() { kit.OK(h.network.t, h.worker.Close()) }

// cut holds up all that goes to or from the host.
func (h *host) cut() (mend func()) {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	outage := make(chan struct{})
	h.outage = outage
	return sync.OnceFunc(func() {
		h.network.mu.Lock()
		defer h.network.mu.Unlock()
		h.outage = nil
		close(outage)
	})
}

func (h *host) dial(ctx context.Context, address string) (net.Conn, error) {
	h.network.mu.Lock()
	to := h.network.hosts[address]
	listener, isCut := to.listener, h.outage != nil || to.outage != nil
	h.network.mu.Unlock()
	switch {
	case isCut:
		return nil, syscall.EHOSTUNREACH
	case listener == nil:
		return nil, syscall.ECONNREFUSED
	}
	conn, err := listener.dial(ctx)
	if err != nil {
		return nil, err
	}
	closed := make(chan struct{})
	return &cable{Conn: conn, from: h, to: to, closed: closed, close: sync.OnceFunc(func() { close(closed) })}, nil
}

// A cable is the caller's end of a connection.
type cable struct {
	net.Conn
	from, to *host
	closed   chan struct{}
	close    func()
}

func (c *cable) waitOutOutages() {
	c.to.network.mu.Lock()
	outages := slices.DeleteFunc([]chan struct{}{c.from.outage, c.to.outage}, func(c chan struct{}) bool { return c == nil })
	c.to.network.mu.Unlock()
	for _, over := range outages {
		select {
		case <-over:
		case <-c.closed:
		}
	}
}

func (c *cable) Read(data []byte) (int, error) {
	size, err := c.Conn.Read(data)
	c.waitOutOutages()
	c.to.bytes.Add(int64(size))
	return size, err
}

func (c *cable) Write(data []byte) (int, error) {
	c.waitOutOutages()
	c.to.bytes.Add(int64(len(data)))
	return c.Conn.Write(data)
}

func (c *cable) Close() error {
	defer c.close()
	return c.Conn.Close()
}
