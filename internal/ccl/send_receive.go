package ccl

import (
	"cmp"
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Nobody is no rank. It is not -1, which a ring that forgets to wrap around would give.
const Nobody = math.MinInt32

// SendReceive sends the buffer's input to one member while it receives its output from another.
func (c *Comm) SendReceive(ctx context.Context, b Buffer, to, from int, options CallOptions) error {
	if !c.valid() || ctx == nil {
		return errNoComm
	}
	line := callsite.User()
	send := half{ctx, Call{Kind: Send, Peer: to, line: line, unconfirmed: true}, options, Buffer{dtype: b.dtype, dst: b.src, src: b.src}}
	receive := half{ctx, Call{Kind: Receive, Peer: from, line: line, unconfirmed: true}, options, Buffer{dtype: b.dtype, dst: b.dst, src: b.dst}}
	switch {
	case to == Nobody && from == Nobody:
		return ctx.Err()
	case to == Nobody:
		return receive.Run(c)
	case from == Nobody:
		return send.Run(c)
	case to == c.rank && from == c.rank:
		return cmp.Or(ctx.Err(), b.copyToSelf(line))
	case c.started != nil:
		return invalid.Argument("a send and a receive at once cannot be started together, at %s; start each by itself, with collective.Nobody for the other", line)
	}
	// Neither half may begin unless the other can.
	if err := cmp.Or(c.checkPeer(&send.call), c.checkPeer(&receive.call)); err != nil {
		return err
	}
	if shared, _ := overlap(b.dst, b.src); shared {
		copied, err := allocate(len(b.src))
		if err != nil {
			return err
		}
		copy(copied, b.src)
		send.buffer.dst, send.buffer.src = copied, copied
	}
	receiving := c.Start(&receive)
	sendErr := send.Run(c)
	return cmp.Or(receiving.Wait(), sendErr)
}

// A half is the send or the receive of a SendReceive.
type half struct {
	ctx     context.Context
	call    Call
	options CallOptions
	buffer  Buffer
}

// Run implements [Task].
func (h *half) Run(c *Comm) error {
	_, err := c.Do(h.ctx, &h.call, h.options, h.buffer)
	return err
}

func (b *Buffer) copyToSelf(line string) error {
	if len(b.dst) != len(b.src) {
		return invalid.Argument("the member sends itself %d elements and receives %d, at %s; they must be as many", b.length(), len(b.dst)/b.dtype.Size(), line)
	}
	copy(b.dst, b.src)
	return nil
}
