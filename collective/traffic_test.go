package collective_test

import (
	"context"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

// A counter measures the data that one member sends. It also makes each message take one second of a fake clock,
// by a stamp in a byte of the header that data leaves unused, so that seconds count rounds.
type counter struct {
	collective.Transport
	start           time.Time
	bytes, messages int
}

const isData = 1 // in byte 1 of a header

func (c *counter) Send(ctx context.Context, to int, header, payload []byte) error {
	header = slices.Clone(header)
	if header[1] == isData {
		c.bytes, c.messages = c.bytes+len(header)+len(payload), c.messages+1
		header[2] = byte(time.Since(c.start)/time.Second + 1)
	}
	return c.Transport.Send(ctx, to, header, payload)
}

func (c *counter) Receive(ctx context.Context, buffer []byte) (int, int, error) {
	from, size, err := c.Transport.Receive(ctx, buffer)
	if err == nil {
		time.Sleep(time.Until(c.start.Add(time.Duration(buffer[2]) * time.Second)))
	}
	return from, size, err
}

// counted runs one all-reduce over counters, checks that it gives the bits of shared memory, and returns the maxima.
func counted(t *testing.T, size, length int) (bytes, messages, rounds int) {
	synctest.Test(t, func(t *testing.T) { bytes, messages, rounds = countedOnFakeClock(t, size, length) })
	return bytes, messages, rounds
}

func countedOnFakeClock(t *testing.T, size, length int) (bytes, messages, rounds int) {
	start, counters, transports := time.Now(), make([]*counter, size), testutil.MemoryTransports(size)
	for rank := range transports {
		counters[rank] = &counter{Transport: transports[rank], start: start}
		transports[rank] = counters[rank]
	}
	pool, random := make([]float32, length+size), rand.New(rand.NewPCG(1, 2))
	for i := range pool {
		pool[i] = float32(random.NormFloat64())
	}
	var want []float32
	member := func(ctx context.Context, c comm) error {
		values := slices.Clone(pool[c.Rank():][:length])
		err := collective.AllReduce(ctx, c, values, values, collective.Sum)
		if err == nil && !slices.Equal(values, want) {
			t.Errorf("member %d of %d has other bits than in shared memory", c.Rank(), size)
		}
		return err
	}
	want = make([]float32, length)
	kit.OK(t, collective.Run(t.Context(), size, func(ctx context.Context, c comm) error {
		return collective.Reduce(ctx, c, want, pool[c.Rank():][:length], collective.Sum, 0)
	}))
	kit.OK(t, collective.RunOver(t.Context(), transports, member))
	for _, c := range counters {
		bytes, messages = max(bytes, c.bytes), max(messages, c.messages)
	}
	return bytes, messages, int(time.Since(start) / time.Second)
}

func groupSizes() []int {
	if kit.Long() {
		return []int{2, 3, 8, 17, 64, 256}
	}
	return []int{2, 3, 8, 17, 64}
}

func TestALargeAllReduceMovesTwiceTheBufferLessTheMembersOwnPart(t *testing.T) {
	kit.SkipIfShort(t)
	t.Parallel()
	const length = 1 << 17
	for _, size := range groupSizes() {
		bytes, _, _ := counted(t, size, length)
		ratio := float64(bytes) / (2 * 4 * length * float64(size-1) / float64(size))
		t.Logf("%d members: %.4f of the least possible", size, ratio)
		if ratio < 0.99 || ratio > 1.02 {
			t.Errorf("%d members sent up to %d bytes each", size, bytes)
		}
	}
}

func TestASmallAllReduceTakesLogarithmicallyManyRounds(t *testing.T) {
	t.Parallel()
	for _, size := range groupSizes() {
		_, messages, rounds := counted(t, size, 100)
		log := bits.Len(uint(size - 1))
		t.Logf("%d members: %d messages, %d rounds", size, messages, rounds)
		if messages > 2*log || rounds > log {
			t.Errorf("%d members sent up to %d messages each, in %d rounds", size, messages, rounds)
		}
	}
}

// With chunks in a pipeline, results come back long before all inputs have gone out.
func TestALargeAllReduceIsPipelined(t *testing.T) {
	t.Parallel()
	const chunks = 8
	transports := testutil.MemoryTransports(3)
	watcher := &firstValues{Transport: transports[0]}
	transports[0] = watcher
	kit.OK(t, collective.RunOver(t.Context(), transports, func(ctx context.Context, c comm) error {
		values := slices.Repeat([]uint8{1}, 3*chunks*(collective.MaxMessage-32))
		return collective.AllReduce(ctx, c, values, values, collective.Sum)
	}))
	kit.Equal(t, watcher.seen, slices.Concat([]byte{1}, slices.Repeat([]byte{1, 3}, chunks-1), []byte{3}))
}

// firstValues records the first byte of each large payload that is sent to member 1.
type firstValues struct {
	collective.Transport
	seen []byte
}

func (f *firstValues) Send(ctx context.Context, to int, header, payload []byte) error {
	if len(payload) > 1000 && to == 1 {
		f.seen = append(f.seen, payload[0])
	}
	return f.Transport.Send(ctx, to, header, payload)
}

// Sizes just past a power of two leave a few members to serve many.
func TestASmallCallGivesAllTheSameAtAnySize(t *testing.T) {
	t.Parallel()
	for _, size := range kit.Size([]int{6, 9, 11, 18, 33, 70, 129}, []int{18}) {
		_, messages, rounds := counted(t, size, 3)
		if log := bits.Len(uint(size - 1)); messages > log+16 || rounds > log+2 {
			t.Errorf("%d members sent up to %d messages each, in %d rounds", size, messages, rounds)
		}
	}
}
