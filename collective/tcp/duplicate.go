package tcp

import (
	"context"
	"fmt"
	"strconv"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Duplicate returns a second transport among the same ranks, with connections of its own, so that either can be closed
// without the other. All ranks must call it as soon as Join has returned, before any other use of the first.
func (t *transport) Duplicate(ctx context.Context) (collective.Transport, error) {
	c := t.config
	c.Instance, c.store, c.port = "", "", "0"
	if c.Rank > 0 {
		waiting, cancel := context.WithTimeout(ctx, c.joinTimeout)
		defer cancel()
		buffer := make([]byte, collective.MaxMessage)
		from, size, err := t.Receive(waiting, buffer)
		if err != nil {
			return nil, fmt.Errorf("waiting for rank 0 to duplicate the transport: %w", err)
		}
		c.port = string(buffer[:size])
		if _, err := strconv.ParseUint(c.port, 10, 16); err != nil || from != 0 {
			return nil, invalid.Argument("rank %d has used the transport already; call Duplicate first in all ranks", from)
		}
	}
	c.joinTimeout = min(c.joinTimeout, c.Timeout) // all have started, so one that does not come is lost
	return join(ctx, c, func(port int) error {
		for rank := 1; rank < c.Size; rank++ {
			if err := t.Send(ctx, rank, nil, []byte(strconv.Itoa(port))); err != nil {
				return err
			}
		}
		return nil
	})
}
