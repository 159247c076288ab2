package tcp

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// eachProtection runs a test with a function that makes jobs.
func eachProtection(t *testing.T, test func(t *testing.T, connect func(size int) []*transport)) {
	for _, p := range kit.Size([]protection{plainTCP, tokenTLS, certificateTLS}, []protection{tokenTLS}) {
		t.Run(p.String(), func(t *testing.T) {
			test(t, func(size int) []*transport {
				address := kit.FreeAddress(t)
				switch {
				case size == 1:
				case p == tokenTLS:
					return joinAll(t, address, size, asIfOffLoopback(longToken))
				case p == certificateTLS:
					return joinAll(t, address, size, withOptions(WithTLS(certified(t, hostIn(address), "rank.example"))))
				}
				return joinAll(t, address, size)
			})
		})
	}
}

func TestTheTransportKeepsTheContract(t *testing.T) {
	eachProtection(t, func(t *testing.T, connect func(int) []*transport) {
		kit.OK(t, testutil.TestTransport(t.Context(), func(size int) ([]collective.Transport, error) { return public(connect(size)), nil }))
	})
}

func TestRanksConnectWhenTheyFirstNeedTo(t *testing.T) {
	all := joinAll(t, kit.FreeAddress(t), 4)
	links := func() []int { return []int{len(all[1].linksTo(0)), len(all[1].linksTo(2)), len(all[1].linksTo(3))} }
	kit.Equal(t, links(), []int{1, 0, 0})
	passOne(t, all[2], all[1])
	passOne(t, all[1], all[2])
	kit.Equal(t, links(), []int{1, 1, 0})
}

func TestRanksThatCallEachOtherAtOnceAndCloseLoseNoMessage(t *testing.T) {
	const size, count = 4, 20
	for round := range kit.Size(40, 10) {
		all := joinAll(t, kit.FreeAddress(t), size)
		leaver := all[round%size]
		var ranks sync.WaitGroup
		for _, own := range all {
			ranks.Go(func() {
				if own == leaver {
					for n := range count * size {
						_ = own.Send(t.Context(), n%size, nil, fmt.Append(nil, n/size)) // that to itself fails
					}
					kit.Equal(t, own.Close(), nil)
					return
				}
				_ = own.Send(t.Context(), leaver.Rank(), nil, nil) // it may have left
				for n := range count + 1 {
					from, message, err := receive(t.Context(), own)
					if from != leaver.Rank() || (err != nil) != (n == count) || err == nil && message != fmt.Sprint(n) {
						t.Errorf("rank %d got %q and %v from rank %d, in place of message %d", own.Rank(), message, err, from, n)
						return
					}
				}
			})
		}
		ranks.Wait()
		for _, own := range all {
			kit.OK(t, own.Close())
		}
	}
}

func expectGone(t *testing.T, own *transport, rank int, words ...string) {
	t.Helper()
	from, _, err := receive(t.Context(), own)
	kit.Equal(t, from, rank)
	kit.Error(t, err, tensor.Unavailable, append(words, fmt.Sprintf("rank %d is gone", rank))...)
}

func TestADeadRankIsNamedToAll(t *testing.T) {
	all := joinAll(t, kit.FreeAddress(t), 4)
	passOne(t, all[1], all[3])
	all[3].kill()
	for _, own := range all[:3] {
		expectGone(t, own, 3, "killed")
		kit.Error(t, own.Send(t.Context(), 3, nil, nil), tensor.Unavailable, "rank 3")
	}
	passOne(t, all[1], all[2])
}

func TestTheOthersGoOnAndWatchEachOtherWithoutRank0(t *testing.T) {
	t.Parallel()
	all := joinAll(t, kit.FreeAddress(t), 5)
	kit.OK(t, all[0].Close())
	for _, own := range all[1:] {
		expectGone(t, own, 0, "closed")
	}
	passOne(t, all[2], all[3])
	all[4].kill()
	for _, own := range all[1:4] {
		expectGone(t, own, 4)
	}
}

func TestASilentRankIsNamedAndAnIdleOneIsNot(t *testing.T) {
	t.Parallel()
	all := joinAll(t, kit.FreeAddress(t), 3, withOptions(WithTimeout(4*time.Second)))
	<-all[2].linksTo(0)[0].turn // so it can write nothing more
	all[2].mu.Lock()            // nor call rank 1, which would then believe its own link and not rank 0
	defer all[2].mu.Unlock()
	for _, own := range all[:2] {
		expectGone(t, own, 2, "has not answered for 4s")
	}
	passOne(t, all[0], all[1])
}

func TestASendThatIsCutShortIsWholeOrNothing(t *testing.T) {
	eachProtection(t, func(t *testing.T, connect func(int) []*transport) {
		all := connect(2)
		// The reader is stopped in the middle of a control frame, which it needs the mutex for.
		all[1].mu.Lock()
		kit.OK(t, all[0].linksTo(1)[0].write(t.Context(), departureFrame, nil, encode(departure{Rank: 0})))
		message, sent := make([]byte, collective.MaxMessage), 0
		for refused := 0; refused < 5; {
			copy(message, bytes.Repeat([]byte{byte(sent)}, len(message)))
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			if all[0].Send(ctx, 1, message[:32], message[32:]) == nil {
				sent++
			} else {
				refused++
			}
			cancel()
		}
		all[1].mu.Unlock()
		kit.OK(t, all[0].Close())
		for n := range sent {
			_, got, err := receive(t.Context(), all[1])
			kit.OK(t, err)
			kit.Equal(t, bytes.Count([]byte(got), []byte{byte(n)}), len(message))
		}
		expectGone(t, all[1], 0, "closed")
	})
}

func TestAWriteThatDoesNotWaitAllocatesNothing(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("elsewhere every write may wait")
	}
	l := joinAll(t, kit.FreeAddress(t), 2)[0].linksTo(1)[0]
	kit.Equal(t, testing.AllocsPerRun(200, func() { kit.OK(t, l.write(t.Context(), heartbeatFrame, nil, nil)) }), 0)
}

func TestBadSendsAreErrors(t *testing.T) {
	own := joinAll(t, kit.FreeAddress(t), 2)[0]
	for _, to := range []int{-1, 0, 2} {
		kit.Error(t, own.Send(t.Context(), to, nil, nil), tensor.InvalidArgument, "cannot send")
	}
	kit.Error(t, own.Send(t.Context(), 1, []byte{1}, make([]byte, collective.MaxMessage)), tensor.InvalidArgument, "split it")
	kit.OK(t, own.Close())
	kit.Error(t, own.Send(t.Context(), 1, nil, nil), tensor.FailedPrecondition, "closed")
	from, _, err := receive(t.Context(), own)
	kit.Equal(t, from, -1)
	kit.Error(t, err, tensor.FailedPrecondition, "closed")
}

func TestARankThatBreaksTheProtocolIsLost(t *testing.T) {
	for _, frame := range []struct {
		kind frameKind
		body []byte
	}{
		{0, nil}, {helloFrame, []byte("{}")}, {heartbeatFrame, []byte{0}}, {messageFrame, make([]byte, collective.MaxMessage+1)},
		{departureFrame, []byte("[")}, {departureFrame, encode(departure{Rank: 2})}, {rosterFrame, encode(roster{Endpoints: make([]endpoint, 2)})},
	} {
		all := joinAll(t, kit.FreeAddress(t), 2)
		_ = all[0].linksTo(1)[0].write(t.Context(), frame.kind, nil, frame.body) // it may be cut off
		expectGone(t, all[1], 0, "not lockstep's protocol")
	}
}

func TestADuplicateOutlivesTheFirstTransport(t *testing.T) {
	eachProtection(t, func(t *testing.T, connect func(int) []*transport) {
		firsts, seconds := connect(3), make([]collective.Transport, 3)
		var ranks sync.WaitGroup
		for rank, first := range firsts {
			ranks.Go(func() { seconds[rank] = kit.Must(first.Duplicate(t.Context())) })
		}
		ranks.Wait()
		for rank, first := range firsts {
			kit.OK(t, first.Close())
			passOne(t, seconds[rank], seconds[(rank+1)%3])
		}
		for _, second := range seconds {
			kit.OK(t, second.Close())
		}
	})
}
