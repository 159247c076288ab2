package testutil_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

type (
	transport = collective.Transport
	comm      = *collective.Comm
)

// buggy plants one bug in a sound transport.
type buggy struct {
	transport
	bug   string
	sends atomic.Int64
	mu    sync.Mutex
	held  []byte
}

func (b *buggy) Send(ctx context.Context, to int, header, payload []byte) error {
	switch n := b.sends.Add(1); {
	case b.bug == "drops" && n == 5:
		return nil
	case b.bug == "repeats" && n == 5:
		_ = b.transport.Send(ctx, to, header, payload)
	case b.bug == "truncates":
		payload = payload[:min(len(payload), 1<<16)]
	case b.bug == "scribbles":
		defer clear(header)
	case b.bug == "misroutes" && to > 3:
		to = 0
	case b.bug == "reorders" && len(payload) == 0:
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.held == nil {
			b.held = append([]byte{}, header...)
			return nil
		}
		defer b.transport.Send(ctx, to, b.held, nil) //nolint:errcheck // the bug
		b.held = nil
	}
	return b.transport.Send(ctx, to, header, payload)
}

func (b *buggy) Receive(ctx context.Context, buffer []byte) (int, int, error) {
	from, size, err := b.transport.Receive(ctx, buffer)
	switch {
	case b.bug == "hides a closed member" && errors.Is(err, io.EOF):
		return b.Receive(ctx, buffer)
	case b.bug == "blames member 0":
		from = max(from, 0)
	case b.bug == "flips a bit in large groups" && b.Size() == 8 && size > 1000:
		buffer[size-2] ^= 1
	}
	return from, size, err
}

func TestTheTransportCheckPassesASoundOneAndCatchesPlantedBugs(t *testing.T) {
	kit.SkipIfShort(t)
	for bug, rule := range map[string]string{
		"": "", "drops": "whole, once and in order", "repeats": "whole, once and in order", "truncates": "whole, once and in order",
		"reorders": "whole, once and in order", "scribbles": "changed a message", "hides a closed member": "report the member",
		"blames member 0": "give -1", "misroutes": "with 5 members", "flips a bit in large groups": "another result",
	} {
		synctest.Test(t, func(t *testing.T) {
			err := testutil.TestTransport(t.Context(), func(size int) ([]transport, error) {
				transports := testutil.MemoryTransports(size)
				for rank, sound := range transports {
					transports[rank] = &buggy{transport: sound, bug: bug}
				}
				return transports, nil
			})
			if (err == nil) != (bug == "") || err != nil && !strings.Contains(err.Error(), rule) {
				t.Errorf("a transport that %s: got %v, want %q", bug, err, rule)
			}
		})
	}
}

// slow is sound, but takes a second for each message.
type slow struct{ transport }

func (s slow) Send(ctx context.Context, to int, header, payload []byte) error {
	time.Sleep(time.Second)
	return s.transport.Send(ctx, to, header, payload)
}

func TestTheTransportCheckWaitsForASlowOne(t *testing.T) {
	kit.SkipIfShort(t)
	synctest.Test(t, func(t *testing.T) {
		kit.OK(t, testutil.TestTransport(t.Context(), func(size int) ([]transport, error) {
			transports := testutil.MemoryTransports(size)
			for rank, sound := range transports {
				transports[rank] = slow{sound}
			}
			return transports, nil
		}))
	})
}

func sum(ctx context.Context, c comm, value int64) (int64, error) {
	values := []int64{value}
	err := collective.AllReduce(ctx, c, values, values, collective.Sum)
	return values[0], err
}

func TestTheScheduleCheckPassesASoundProgram(t *testing.T) {
	var runs atomic.Int64
	kit.OK(t, testutil.CheckSchedules(t, 3, func(ctx context.Context, c comm) (int64, error) {
		runs.Add(1)
		if err := collective.Start(c, func(c comm) error { return collective.Barrier(ctx, c) }).Wait(); err != nil {
			return 0, err
		}
		return sum(ctx, c, int64(c.Rank()))
	}, testutil.WithSchedules(10)))
	kit.Equal(t, runs.Load(), 3*(10+3*2))
}

func TestTheScheduleCheckCatchesPlantedBugsAndItsSeedRepeatsThem(t *testing.T) {
	var arrivals atomic.Int64
	ticket := func() int64 { return arrivals.Add(1) % 3 }
	for want, program := range map[string]func(context.Context, comm) (int64, error){
		"with delayed calls: member": func(ctx context.Context, c comm) (int64, error) { // depends on who goes on first
			err := collective.Barrier(ctx, c)
			return ticket(), err
		},
		"reported no error": func(ctx context.Context, c comm) (int64, error) { // swallows an error
			total, _ := sum(ctx, c, 1)
			return total, nil
		},
		"index out of range": func(ctx context.Context, c comm) (int64, error) { // uses a result before its error
			all, err := collective.AllGather(ctx, c, nil, []int64{1})
			return all[2], err
		},
		"deadlock": func(ctx context.Context, c comm) (int64, error) { // counts on buffered sends
			return 0, collective.Send(ctx, c, []bool{}, (c.Rank()+1)%3)
		},
	} {
		err := testutil.CheckSchedules(t, 3, program)
		found, ok := errors.AsType[*testutil.ScheduleError](err)
		if !ok || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "WithOnlySchedule(") {
			t.Errorf("got %v, want %q", err, want)
			continue
		}
		for range 3 {
			again, _ := errors.AsType[*testutil.ScheduleError](testutil.CheckSchedules(t, 3, program, testutil.WithOnlySchedule(found.Seed)))
			if again == nil || again.Seed != found.Seed || again.Err.Error() != found.Err.Error() {
				t.Errorf("seed %d gave %v, and then %v", found.Seed, found, again)
			}
		}
	}
}
