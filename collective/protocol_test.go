package collective_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// A transcript holds a digest of each message that its taps have sent.
type transcript struct {
	mu       sync.Mutex
	messages []string
}

type tap struct {
	collective.Transport
	*transcript
}

func (t tap) Send(ctx context.Context, to int, header, payload []byte) error {
	t.mu.Lock()
	t.messages = append(t.messages, fmt.Sprintf("%d %x %x", to, header, sha256.Sum256(payload)))
	t.mu.Unlock()
	return t.Transport.Send(ctx, to, header, payload)
}

func errorOf[T any](_ T, err error) error { return err }

func everyCall(ctx context.Context, c comm, length int) error {
	in, out := slices.Repeat([]int32{int32(c.Rank() + 1)}, length), make([]int32, length)
	return errors.Join(
		collective.AllReduce(ctx, c, out, in, collective.Sum, collective.WithLabel("a")),
		collective.Reduce(ctx, c, out, in, collective.Max, 1),
		errorOf(collective.ReduceScatter(ctx, c, nil, in, collective.Min)),
		collective.Broadcast(ctx, c, out, 1),
		errorOf(collective.AllGather(ctx, c, nil, in)),
		errorOf(collective.Gather(ctx, c, nil, in, 1)),
		errorOf(collective.Scatter(ctx, c, nil, in, 1)),
		errorOf(collective.AllToAll(ctx, c, nil, in)),
		errorOf(collective.Permute(ctx, c, nil, in, collective.Shift(c.Size(), 1))),
		collective.Barrier(ctx, c),
	)
}

// Processes of different releases work together, so a change to any message needs a new version of the protocol.
func TestTheMessagesAreFixed(t *testing.T) {
	t.Parallel()
	for version, digests := range map[int]map[int]string{
		1: {2: "a02213ef3f0e4dd9", 3: "368b095f34de6ed2", 16: "bfbf69edab78a8c7"},
		2: {2: "9487b4d4b497ed24", 3: "9e91015995931ee5", 16: "cb83677256312550"},
	} {
		for size, want := range digests {
			t.Run(fmt.Sprintf("version %d of %d", version, size), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { checkMessages(t, version, size, want) })
			})
		}
	}
}

func checkMessages(t *testing.T, version, size int, want string) {
	sent, ends := &transcript{}, testutil.MemoryTransports(2+size%2)
	for i, end := range ends {
		ends[i] = tap{end, sent}
	}
	kit.OK(t, overOwners(t.Context(), version, ends, inTurn(size, len(ends)), func(ctx context.Context, c comm) error {
		sub := kit.Must(collective.Split(ctx, c, 7, -c.Rank()))
		kit.OK(t, errors.Join(everyCall(ctx, c, 5), everyCall(ctx, sub, 5000)))
		if c.Rank() == 0 {
			kit.OK(t, collective.Send(ctx, c, []bool{true}, 1))
		} else if c.Rank() == 1 {
			kit.OK(t, collective.Receive(ctx, c, []bool{false}, 0))
		}
		time.Sleep(time.Duration(1+c.Rank()) * time.Hour) // sets the order of leaving
		sub.Leave(errBroken)
		return nil
	}))
	slices.Sort(sent.messages)
	digest := sha256.Sum256(fmt.Append(nil, sent.messages))
	if got := fmt.Sprintf("%x", digest[:8]); got != want {
		t.Errorf("the messages of %d members have the digest %s, want %s", size, got, want)
	}
}
