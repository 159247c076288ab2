package remote_test

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func sumOfIndices(t *testing.T, d device, replicas int) error {
	got, err := ops.Eval(t.Context(), d, func(s scope) ops.Handle { return parallel.Sum(s, parallel.DeviceIndex(s)) })
	if want := kit.Must(tensor.From(replicas * (replicas - 1) / 2)); err == nil && got.String() != want.String() {
		t.Errorf("got %v, want %v", got, want)
	}
	return err
}

func TestAStepOutlastsAnOutageThatIsShorterThanTheTimeout(t *testing.T) {
	for _, victim := range []string{"client", "a"} {
		for _, linked := range []bool{false, true} {
			onNetwork(t, func(t *testing.T, n *network) {
				d := kit.Over(t, n.connect([]*host{n.start("a"), n.start("b")}, remote.WithTimeout(5*time.Minute)).Replicas(2)...)
				if linked {
					kit.OK(t, sumOfIndices(t, d, 2))
				}
				time.Sleep(70 * time.Second) // so that the last sign of life may be old
				time.AfterFunc(290*time.Second, n.host(victim).cut())
				kit.OK(t, sumOfIndices(t, d, 2))
			})
		}
	}
}

func TestASilentWorkerIsLostAtTheTimeout(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		cluster := n.connect([]*host{a}, remote.WithTimeout(5*time.Minute))
		defer a.cut()()
		start := time.Now()
		kit.Error(t, cluster.Check(t.Context(), "worker", 0), tensor.Unavailable, "has not answered for 5m")
		if waited := time.Since(start); waited < 5*time.Minute || waited > 7*time.Minute {
			t.Errorf("it was given up after %v", waited)
		}
	})
}

func TestASlowOpIsNotTakenForALostWorker(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		slow := n.serve("a", testutil.Inject(cpu.New(0), testutil.AtEvery("Neg"), testutil.Delay(10*time.Minute)))
		kit.Run(t, task(n.connect([]*host{slow}), 0), func(s scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
	})
}

func TestAnUnreachableTaskIsNamedAndChangesNothing(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a, dead, mute := n.start("a"), n.host("dead"), n.host("mute")
		cluster := n.connect([]*host{a})
		defer mute.listen().Close() //nolint:errcheck // the test is over
		for _, h := range []*host{dead, mute} {
			kit.Error(t, cluster.Update(t.Context(), jobOf(a, h)), tensor.Unavailable, "task 1", h.address)
			kit.OK(t, cluster.Check(t.Context(), "worker", 0))
		}
		kit.OK(t, cluster.Update(t.Context(), jobOf(a, n.start("b"))))
		kit.Is(t, keep(t, task(cluster, 1), kit.M), kit.M)
	})
}

func TestAClientCanWaitForWorkersThatStartLate(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		var log strings.Builder
		hosts, wait := []*host{n.start("a"), n.host("b")}, remote.WithStartupWait(time.Minute)
		options := []remote.Option{wait, remote.WithDialer(n.host("client").dial), remote.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))}
		start := time.Now()
		_, err := remote.Connect(t.Context(), jobOf(hosts...), options...)
		kit.Error(t, err, tensor.Unavailable, "after a wait of 1m", "b:7000")
		kit.Equal(t, time.Since(start), time.Minute)
		kit.Equal(t, strings.Count(log.String(), "waiting for a worker"), 1)

		short, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = remote.Connect(short, jobOf(hosts...), options...)
		kit.Error(t, err, tensor.DeadlineExceeded, "b:7000")

		start = time.Now()
		_, err = remote.Connect(t.Context(), jobOf(n.start("c", remote.WithToken("secret"))), options...)
		kit.Error(t, err, tensor.Unauthenticated)
		kit.Equal(t, time.Since(start), 0)

		var starting sync.WaitGroup
		starting.Go(func() { time.Sleep(50 * time.Second); n.start("b") })
		cluster := kit.Must(remote.Connect(t.Context(), jobOf(hosts...), options...))
		defer cluster.Close()
		starting.Wait()
		kit.OK(t, sumOfIndices(t, kit.Over(t, cluster.Replicas(2)...), 2))
	})
}
