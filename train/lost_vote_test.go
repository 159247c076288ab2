package train_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/sharded"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
)

// A lossyTransport counts the messages that it sends while it is armed, and loses one, or with a delay holds it up.
type lossyTransport struct {
	collective.Transport
	armed atomic.Bool
	sent  atomic.Int64
	lost  int64
	delay time.Duration
}

func (l *lossyTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	if l.armed.Load() && l.sent.Add(1) == l.lost {
		if l.delay == 0 {
			return nil
		}
		time.Sleep(l.delay)
		ctx = context.WithoutCancel(ctx) // it is on its way, whatever has become of its call
	}
	return l.Transport.Send(ctx, to, header, payload)
}

// ownDigest hashes what this process holds of a job's variables, which it can do even once no step succeeds.
func ownDigest(job train.Job) string {
	hash := sha256.New()
	_ = ops.Run(context.Background(), job.Device, func(s *ops.Scope) error { // its vote may fail
		for _, v := range variablesOf(job) {
			for _, part := range parallel.Unpack(s, sharded.Parts(s, v.Read(s))) {
				hash.Write(kit.Must(part.Read(s.Context())).Bytes())
			}
		}
		return nil
	})
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

// A fate is how far one process came.
type fate struct {
	steps   int
	digests []string // after each step, and then at the end
	err     error
}

// loseMessage runs three steps in two processes, and loses one that the second sends in the second step. It also returns how many
// those are.
func loseMessage(t *testing.T, c setup, lost int64) (fates [2]fate, messages int64) {
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		quietly := parallel.WithCollectives(collective.WithTimeout(time.Minute), collective.WithStallWarning(time.Hour, slog.New(slog.DiscardHandler)))
		for process, transport := range testutil.MemoryTransports(2) {
			processes.Go(func() {
				own, e := &lossyTransport{Transport: transport, lost: lost}, &fates[process]
				d := kit.Must(parallel.Join(t.Context(), own, cpu.Devices(2-process), quietly, shardingIf(c.sharded)))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				job := c.job(withAdam, d)
				job.AfterStep = func(p train.Progress) error {
					own.armed.Store(false)
					e.digests = append(e.digests, ownDigest(job))
					own.armed.Store(process == 1 && p.Steps == 1)
					return nil
				}
				p, err := train.Fit(t.Context(), job)
				own.armed.Store(false)
				e.steps, e.err, e.digests = p.Steps, err, append(e.digests, ownDigest(job))
				if process == 1 {
					messages = own.sent.Load()
				}
			})
		}
		processes.Wait()
	})
	return fates, messages
}

func TestAProcessThatMissesAVoteKeepsItsRowsAsTheyWere(t *testing.T) {
	for _, c := range kit.Size([]setup{{sparse: true}, {sharded: true}, {sparse: true, sharded: true}}, []setup{{sparse: true, sharded: true}}) {
		want, messages := loseMessage(t, c, 0)
		parted := false
		for lost := messages; lost > 0; lost -= 1 + (messages-lost)/kit.Size[int64](3, 1) { // the vote is last
			got, _ := loseMessage(t, c, lost)
			for process, e := range got {
				if e.digests[len(e.digests)-1] != want[process].digests[e.steps-1] {
					t.Errorf("%+v: without message %d, process %d ends with %+v, want the digest of its last step in %v", c, lost, process, e, want[process].digests)
				}
			}
			parted = parted || got[0].steps != got[1].steps
		}
		kit.Equal(t, parted, true)
	}
}
