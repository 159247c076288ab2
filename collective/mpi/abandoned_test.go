package mpi_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/collective/mpi"
	"github.com/lockstep/lockstep/internal/memory"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// lateEnd is a context that ends once a send is under way: when Send asks for Err a second time.
type lateEnd struct {
	context.Context
	cancel context.CancelFunc
	asked  atomic.Bool
}

func (c *lateEnd) Err() error {
	if c.asked.Swap(true) {
		c.cancel()
	}
	return c.Context.Err()
}

// abandonASend has rank 0 give up a send and free its memory, before rank 1 looks for the message.
func abandonASend(ctx context.Context, job *mpi.Job) {
	data, signals, buffer := job.Transport(), job.Transport(), make([]byte, collective.MaxMessage)
	if job.Rank() == 0 {
		mpi.GiveUpAtOnce()
		heap := memory.NewHeap(job, 1<<30, nil)
		extent := kit.Must(heap.Take(1 << 20))
		ending := &lateEnd{}
		ending.Context, ending.cancel = context.WithCancel(ctx)
		if err := data.Send(ending, 1, []byte{1}, extent.Bytes()); !errors.Is(err, context.Canceled) {
			panic(fmt.Sprint("the send was not given up: ", err))
		}
		heap.Free(extent)
		heap.Trim(0)
		kit.Must(0, errors.Join(data.Send(ctx, 1, []byte{2}, nil), signals.Send(ctx, 1, []byte{0}, nil)))
		return
	}
	_, _, err := signals.Receive(ctx, buffer)
	kit.Must(0, err)
	if _, size, err := data.Receive(ctx, buffer); size != 1 || buffer[0] != 2 {
		panic(fmt.Sprintf("got %d bytes that start with %d, and %v", size, buffer[0], err))
	}
}

func TestMemoryMayBeFreedOnceItsSendIsGivenUp(t *testing.T) {
	t.Parallel()
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) { runRanks(t, launch, 2, "abandon") })
}
