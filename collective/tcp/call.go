package tcp

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strconv"
	"syscall"

	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// An endpoint is where a rank listens.
type endpoint struct {
	Host string `json:",omitempty"` // empty for rank 0's machine, which each rank reaches in its own way
	Port int
	Name string `json:",omitempty"` // in its certificate, if that is not the host
}

// connect starts to call a rank, unless there is no need.
func (t *transport) connect(rank int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &t.peers[rank]
	if p.calling || p.isSettled() || t.ctx.Err() != nil {
		return
	}
	p.calling = true
	at := p.endpoint
	t.running.Go(func() {
		l, err := t.callPeer(rank, at)
		t.update(rank, func(p *peer) {
			p.calling = false
			if err == nil {
				p.links = append(p.links, l)
			} else if len(p.links) == 0 { // or else it has called us meanwhile
				p.markGone(rank, err)
			}
		})
		if err == nil {
			t.serve(rank, l)
		}
	})
}

// callPeer tries for as long as a link may be silent. A rank listens from before it joins, so a closed port is final.
func (t *transport) callPeer(rank int, at endpoint) (*link, error) {
	ctx, giveUp := context.WithCancelCause(t.ctx)
	defer giveUp(nil)
	liveness.Watch(ctx, t.Timeout, &t.running, giveUp)
	host := cmp.Or(at.Host, t.host)
	address := net.JoinHostPort(host, strconv.Itoa(at.Port))
	for tries := 0; ; tries++ {
		l, _, err := t.call(ctx, address, cmp.Or(at.Name, host), hello{From: t.identity, To: rank})
		if err == nil {
			return l, nil
		}
		if isFinal(err) || errors.Is(err, syscall.ECONNREFUSED) {
			return nil, tensor.Errorf(tensor.Unavailable, "rank %d called it at %s: %w", t.Rank(), address, err)
		}
		if !pause(ctx, backoff(tries)) {
			return nil, tensor.Errorf(tensor.Unavailable, "rank %d called it at %s, and %w; ranks must be able to reach each other on any port", t.Rank(), address, context.Cause(ctx))
		}
	}
}

// call makes one attempt at a link, which the caller must serve.
func (t *transport) call(ctx context.Context, address, name string, greeting hello) (*link, verdict, error) {
	socket, err := (&net.Dialer{Timeout: t.Timeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, verdict{}, tensor.Errorf(tensor.Unavailable, "%w", err)
	}
	l := t.newLink(socket.(*net.TCPConn))
	var v verdict
	err = l.during(ctx, func() (err error) {
		v, err = l.call(name, greeting)
		return err
	})
	if err != nil {
		return nil, verdict{}, err
	}
	return l, v, nil
}

// during runs a part of the handshake, and ends the link if that fails or ctx ends first. Its error is Unavailable unless
// one side has refused the other.
func (l *link) during(ctx context.Context, part func() error) error {
	stop := context.AfterFunc(ctx, func() { l.end(ctx.Err()) })
	err := part()
	if !stop() {
		err = cmp.Or(err, ctx.Err())
	}
	if err == nil {
		return nil
	}
	l.end(err)
	if isNetworkError(err) || errors.Is(err, ctx.Err()) {
		return tensor.Errorf(tensor.Unavailable, "the handshake broke off: %w", context.Cause(l.ctx))
	}
	return err
}

// isFinal reports whether another call would be refused as this one was.
func isFinal(err error) bool { return !errors.Is(err, tensor.Unavailable) }
