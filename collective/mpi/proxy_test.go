package mpi_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/collective/mpi"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// The transport suite wants all of a group's transports in one process, so proxies stand for those of real ranks.

type Letter struct {
	Call, Rank      int
	Header, Payload []byte
	Failure         string
}

// A Rank serves its transports to the test, one after another.
type Rank struct {
	job *mpi.Job

	mu        sync.Mutex // guards the rest
	transport collective.Transport
	calls     map[int]call
}

type call struct {
	ctx    context.Context
	cancel context.CancelFunc
}

func (r *Rank) call(number int) call {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.calls[number].ctx == nil {
		ctx, cancel := context.WithCancel(context.Background())
		r.calls[number] = call{ctx, cancel}
	}
	return r.calls[number]
}

func (r *Rank) current() collective.Transport {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.transport
}

func (r *Rank) Open(_ Letter, out *Letter) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.transport = r.job.Transport()
	out.Rank = r.transport.Rank()
	return nil
}

func (r *Rank) Cancel(in Letter, _ *Letter) error { r.call(in.Call).cancel(); return nil }
func (r *Rank) Close(Letter, *Letter) error       { return r.current().Close() }

func (r *Rank) Send(in Letter, _ *Letter) error {
	defer clear(in.Payload) // as a caller may
	return r.current().Send(r.call(in.Call).ctx, in.Rank, in.Header, in.Payload)
}

var received = make([]byte, collective.MaxMessage)

func (r *Rank) Receive(in Letter, out *Letter) error {
	from, size, err := r.current().Receive(r.call(in.Call).ctx, received)
	out.Rank, out.Payload = from, bytes.Clone(received[:size])
	if err != nil {
		out.Failure = err.Error()
	}
	return nil
}

func serveProxy(job *mpi.Job, socket string) {
	server := rpc.NewServer()
	kit.Must(0, server.Register(&Rank{job: job, calls: map[int]call{}}))
	server.ServeConn(kit.Must(net.Dial("unix", socket)))
}

type proxy struct {
	client     *rpc.Client
	rank, size int
}

var lastCall atomic.Int64

func (p *proxy) ask(ctx context.Context, method string, in Letter) (out Letter, err error) {
	in.Call = int(lastCall.Add(1))
	defer context.AfterFunc(ctx, func() { _ = p.client.Call("Rank.Cancel", Letter{Call: in.Call}, &Letter{}) })()
	err = p.client.Call("Rank."+method, in, &out)
	if out.Failure != "" {
		err = errors.New(out.Failure)
	}
	return out, err
}

func (p *proxy) Rank() int { return p.rank }
func (p *proxy) Size() int { return p.size }

func (p *proxy) Send(ctx context.Context, to int, header, payload []byte) error {
	_, err := p.ask(ctx, "Send", Letter{Rank: to, Header: header, Payload: payload})
	return err
}

func (p *proxy) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	out, err := p.ask(ctx, "Receive", Letter{})
	return out.Rank, copy(buffer, out.Payload), err
}

func (p *proxy) Close() error {
	_, err := p.ask(context.Background(), "Close", Letter{})
	return err
}

// startProxies returns a client for each rank of a new job, which ends with the function returned.
func startProxies(t *testing.T, launch kit.Launcher, size int) (clients []*rpc.Client, end func()) {
	socket := filepath.Join(t.TempDir(), "s")
	listener := kit.Must(net.Listen("unix", socket))
	var job sync.WaitGroup
	job.Go(func() {
		defer listener.Close() //nolint:errcheck // it ends the wait for ranks that never came
		runRanks(t, launch, size, "proxy", socket)
	})
	for range size {
		connection, err := listener.Accept()
		if err != nil {
			break // runRanks has said why
		}
		clients = append(clients, rpc.NewClient(connection))
	}
	return clients, func() {
		for _, client := range clients {
			kit.OK(t, client.Close())
		}
		job.Wait()
	}
}

func TestTheTransportPassesTheSuite(t *testing.T) {
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) {
		launch(t, 1) // which may skip
		if strings.HasSuffix(t.Name(), "MPICH") {
			kit.SkipIfShort(t) // our side is the same with either MPI
		}
		// The jobs start before the suite does, which would take a slow start for a hang.
		jobs := map[int][]*rpc.Client{}
		for _, size := range []int{1, 2, 3, 5, 8} {
			clients, end := startProxies(t, launch, size)
			defer end()
			jobs[size] = clients
		}
		kit.OK(t, testutil.TestTransport(t.Context(), func(size int) ([]collective.Transport, error) {
			transports := make([]collective.Transport, size)
			if len(jobs[size]) != size {
				return nil, fmt.Errorf("no job of %d ranks is running", size)
			}
			for _, client := range jobs[size] {
				p := &proxy{client: client, size: size}
				p.rank = kit.Must(p.ask(t.Context(), "Open", Letter{})).Rank
				transports[p.rank] = p
			}
			return transports, nil
		}))
	})
}
