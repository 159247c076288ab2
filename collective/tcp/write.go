package tcp

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

func (t *transport) Send(ctx context.Context, to int, header, payload []byte) error {
	switch size := len(header) + len(payload); {
	case to < 0 || to >= len(t.peers) || to == t.Rank():
		return invalid.Argument("rank %d cannot send to rank %d; it must be another from 0 to %d", t.Rank(), to, len(t.peers)-1)
	case size > collective.MaxMessage:
		return invalid.Argument("the message has %d bytes; split it into parts of at most %d", size, collective.MaxMessage)
	case ctx.Err() != nil:
		return cancellation.Error(ctx)
	case t.ctx.Err() != nil:
		return errClosed
	}
	l, err := t.linkTo(ctx, to)
	if err != nil {
		return err
	}
	err = l.write(ctx, messageFrame, header, payload)
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return cancellation.Error(ctx)
	}
	return tensor.Errorf(tensor.Unavailable, "rank %d takes no more messages: %w", to, err)
}

// A writer is the sending half of a link.
type writer struct {
	turn chan struct{} // holds a token while nobody writes; whoever has taken it owns the fields below

	pollPeer func() bool
	head     []byte // room for a prefix and a header
	unsent   []byte // the rest of a frame whose sender gave up waiting
	broken   error  // why nothing more can be written
}

// write sends a whole frame, or none of it if it returns an error and the link lasts. If ctx ends in mid-frame it
// returns nil, and the rest goes out with the next write.
func (l *link) write(ctx context.Context, kind frameKind, header, payload []byte) error {
	if err := l.takeTurn(ctx); err != nil {
		return err
	}
	defer ccl.Signal(l.turn)
	if len(l.unsent) > 0 && l.broken == nil {
		l.broken = l.writeWaiting(ctx, net.Buffers{l.unsent})
	}
	if l.broken != nil {
		return l.broken
	}
	if len(l.unsent) > 0 {
		return ctx.Err()
	}
	l.head = append(appendPrefix(l.head[:0], kind, len(header)+len(payload)), header...)
	err := l.writeFrame(ctx, l.head, payload)
	l.broken = err
	if kind == goodbyeFrame {
		l.broken = errClosed
	}
	return err
}

func (l *link) takeTurn(ctx context.Context) error {
	select {
	case <-l.turn:
		return nil
	default:
	}
	select {
	case <-l.turn:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.ctx.Done():
		return context.Cause(l.ctx)
	}
}

func (l *link) writeFrame(ctx context.Context, head, payload []byte) error {
	if l.sealer != nil {
		records, err := l.sealer.seal(head, payload)
		if err != nil {
			return err
		}
		defer recordBuffers.Put(records)
		head, payload = records.Bytes(), nil
	}
	for p := spinner(0); ; {
		n := l.raw.write(head, payload)
		head, payload = head[min(n, len(head)):], payload[max(n-len(head), 0):]
		if len(head)+len(payload) == 0 {
			return nil
		}
		// The other rank may be writing too, and reads only once there is room for that.
		if ctx.Err() != nil || !p.lasts(l.pollPeer() || n > 0) {
			return l.writeWaiting(ctx, net.Buffers{head, payload})
		}
	}
}

// writeWaiting waits for the socket. If ctx ends first it keeps a copy of the rest, which the next write sends before
// its own frame, and returns nil.
func (l *link) writeWaiting(ctx context.Context, rest net.Buffers) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = l.socket.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	_, err := rest.WriteTo(l.socket)
	if !stop() {
		<-interrupted
		_ = l.socket.SetWriteDeadline(time.Time{})
	}
	l.unsent = nil
	switch {
	case err != nil && l.ctx.Err() != nil:
		return context.Cause(l.ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		l.unsent = bytes.Join(rest, nil)
		ccl.Signal(l.wake)
		return nil
	}
	return err
}
