package testutil

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/guard"
)

// TestTransport checks an implementation of [collective.Transport]: first each rule of the interface, and then
// every collective, whose results must have the bits that shared memory gives. It calls connect for each case, to
// get all transports of a new group in order of rank, and closes them. The error says which rule was broken.
func TestTransport(ctx context.Context, connect func(size int) ([]collective.Transport, error)) error {
	type testCase struct {
		rule  string
		size  int
		check func(context.Context, []collective.Transport) error
	}
	cases := []testCase{
		{"Receive must end with its context, and give -1 as the sender", 2, closing(checkReceiveEnds)},
		{"each message must arrive whole, once and in order, and Send must be done with its slices when it returns", 3, closing(checkDelivery)},
		{"Close must deliver what was sent, and then Receive must report the member", 2, checkClose},
	}
	for _, size := range []int{1, 2, 3, 5, 8} {
		cases = append(cases, testCase{"every collective must give the results of shared memory", size, checkCollectives})
	}
	for _, c := range append(cases, testCase{"a mismatch and a failure must reach every member", 3, checkFailures}) {
		err := watched(ctx, func(ctx context.Context) error {
			transports, err := connect(c.size)
			if err != nil {
				return fmt.Errorf("connecting: %w", err)
			}
			for rank := range max(c.size, len(transports)) {
				if len(transports) != c.size || transports[rank].Rank() != rank || transports[rank].Size() != c.size {
					return fmt.Errorf("connect must return %d transports of that Size, in order of Rank", c.size)
				}
			}
			return c.check(ctx, transports)
		})
		if err != nil {
			return fmt.Errorf("%s, but with %d members: %w", c.rule, c.size, err)
		}
	}
	return nil
}

func closing(check func(context.Context, []collective.Transport) error) func(context.Context, []collective.Transport) error {
	return func(ctx context.Context, transports []collective.Transport) error {
		err := check(ctx, transports)
		for _, t := range transports {
			err = errors.Join(err, t.Close())
		}
		return err
	}
}

func checkReceiveEnds(ctx context.Context, transports []collective.Transport) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	if from, _, err := transports[0].Receive(ctx, make([]byte, collective.MaxMessage)); from != -1 || err == nil {
		return fmt.Errorf("it returned sender %d and error %v", from, err) //nolint:errorlint // it may be nil
	}
	return nil
}

var letterSizes = []int{2, 33, collective.MaxMessage, 1000, collective.MaxMessage - 1, 2, 2, 70_000}

// letterOf returns the nth message of a stream. Its first byte names the stream.
func letterOf(stream, n int) []byte {
	data := make([]byte, letterSizes[n%len(letterSizes)])
	for i := range data {
		data[i] = byte(stream + i*(2*n+1) + i>>8)
	}
	return data
}

func sendLetters(ctx context.Context, t collective.Transport, stream, count int) (err error) {
	defer guard.Recover(&err)
	for n := range count {
		data := letterOf(stream, n)
		cut := min(len(data), 32)
		if err := t.Send(ctx, 0, data[:cut:cut], data[cut:]); err != nil {
			return fmt.Errorf("sending: %w", err)
		}
		if !bytes.Equal(data, letterOf(stream, n)) {
			return errors.New("it changed a message that it was sending")
		}
		clear(data)
	}
	return nil
}

// receiveLetters expects count messages in each stream. Streams 2m and 2m+1 come from member m.
func receiveLetters(ctx context.Context, t collective.Transport, streams []int, count int) error {
	buffer, seen := make([]byte, collective.MaxMessage), map[int]int{}
	for range len(streams) * count {
		from, size, err := t.Receive(ctx, buffer)
		if err != nil {
			return fmt.Errorf("after the messages %v by stream, receiving: %w", seen, err)
		}
		stream := int(buffer[0])
		if !slices.Contains(streams, stream) || from != stream/2 || !bytes.Equal(buffer[:size], letterOf(stream, seen[stream])) {
			return fmt.Errorf("%d bytes said to be from member %d are not the next message that it sent", size, from)
		}
		seen[stream]++
		progressed(ctx)
	}
	return nil
}

func checkDelivery(ctx context.Context, transports []collective.Transport) error {
	const count = 24
	streams := []int{2, 3, 4, 5}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var sending sync.WaitGroup
	for _, stream := range streams {
		sending.Go(func() {
			if err := sendLetters(ctx, transports[stream/2], stream, count); err != nil {
				cancel(err)
			}
		})
	}
	if err := receiveLetters(ctx, transports[0], streams, count); err != nil {
		cancel(err)
	}
	sending.Wait()
	return context.Cause(ctx)
}

func checkClose(ctx context.Context, transports []collective.Transport) error {
	ctx, cancel := context.WithCancel(ctx)
	sent := make(chan error, 1)
	go func() { sent <- errors.Join(sendLetters(ctx, transports[1], 2, 4), transports[1].Close()) }()
	err := receiveLetters(ctx, transports[0], []int{2}, 4)
	if err == nil {
		if from, _, lost := transports[0].Receive(ctx, make([]byte, collective.MaxMessage)); from != 1 || lost == nil {
			err = fmt.Errorf("it returned sender %d and error %v", from, lost) //nolint:errorlint // it may be nil
		}
	}
	cancel()
	return errors.Join(err, transports[0].Close(), <-sent)
}
