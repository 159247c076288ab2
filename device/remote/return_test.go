package remote_test

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/internal/driver"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

var unlogged = slog.New(slog.DiscardHandler)

func tasksOf(d device) (tasks []int) {
	for _, leaf := range customdevice.Leaves(d) {
		tasks = append(tasks, leaf.Name().Task)
	}
	return tasks
}

// scripted returns a job of 10 steps that takes a second each, and does something after some of them, once.
func scripted(t *testing.T, d device, script map[int]func(), options ...variable.Option) (train.Job, *variable.Variable, *strings.Builder) {
	job, seen, log := counting(t, nil, d, options...)
	job.Steps = 10
	job.AfterStep = func(p train.Progress) error {
		if action := script[p.Steps]; action != nil {
			delete(script, p.Steps)
			action()
		}
		time.Sleep(time.Second)
		return nil
	}
	return job, seen, log
}

func TestAJobOutlivesRestartsOfAllItsWorkersInTurn(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a, b := n.start("a"), n.start("b")
		d := kit.Over(t, n.connect([]*host{a, b}).Replicas(4)...)
		job, seen, log := scripted(t, d, map[int]func(){1: a.kill, 3: func() { n.start("a") }, 5: b.kill, 7: func() { n.start("b") }})
		kit.Must(train.Fit(t.Context(), job))
		kit.Run(t, d, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 50, 50, 50, 50) })
		kit.Equal(t, tasksOf(d), []int{0, 0, 1, 1})
		kit.Equal(t, strings.Count(log.String(), "gone back to its machine"), 4)
	})
}

func TestASilentWorkerIsLeftAndThenUsedAgain(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a, b := n.start("a"), n.start("b")
		d := kit.Over(t, n.connect([]*host{a, b}).Replicas(2)...)
		var mend func()
		job, seen, log := scripted(t, d, map[int]func(){2: func() { mend = a.cut() }, 4: func() { mend() }, 8: b.kill})
		kit.Must(train.Fit(t.Context(), job))
		kit.Run(t, d, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 50, 50) })
		kit.Equal(t, tasksOf(d), []int{0, 0})
		kit.Equal(t, strings.Count(log.String(), "has not answered"), 1)
	})
}

func TestTheOnlyWorkerIsUsedAgainFromACheckpoint(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		d := kit.Over(t, n.connect([]*host{a}).Replicas(2)...)
		job, seen, _ := scripted(t, d, map[int]func(){5: func() { a.kill(); n.start("a") }})
		job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(variable.Folder(t.TempDir())), 2
		kit.Must(train.Fit(t.Context(), job))
		kit.Run(t, d, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 50, 50) })
	})
}

func TestAJobThatKeepsEndingItsWorkerEndsToo(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		restart := func() { a.kill(); n.start("a") }
		d := kit.Over(t, n.connect([]*host{a}).Replicas(2)...)
		err := train.Retry(t.Context(), d, nil, unlogged, func() error { restart(); return sumOfIndices(t, d, 2) })
		kit.Error(t, err, tensor.Unavailable, "may be ending them")

		kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, func() error { return sumOfIndices(t, d, 2) }))
		job, _, _ := counting(t, nil, d)
		job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(variable.Folder(t.TempDir())), 2
		job.AfterStep = func(p train.Progress) error {
			if p.Steps == 3 {
				restart()
			}
			return nil
		}
		_, err = train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.DataLoss, "no step after 3")
	})
}

// displaced returns two replicas that are both on the second worker, and a function that lets them go back.
func displaced(t *testing.T, n *network) (d device, chance func(), log *strings.Builder) {
	a := n.start("a")
	d, log = kit.Over(t, n.connect([]*host{a, n.start("b")}).Replicas(2)...), &strings.Builder{}
	step := func() error { return sumOfIndices(t, d, 2) }
	a.kill()
	kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, step))
	return d, func() {
		for range 6 {
			time.Sleep(time.Second)
			kit.OK(t, train.Retry(t.Context(), d, nil, slog.New(slog.NewTextHandler(log, nil)), step))
		}
	}, log
}

func TestAReplicaTakesAllItsValuesBackAndWaitsForOpenSteps(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		d, chance, _ := displaced(t, n)
		own, kept := kit.Variable(t, d, "own", float32(0), variable.WithValuePerDevice()), keep(t, d, kit.M)
		n.start("a")
		kit.Run(t, d, func(s scope) {
			own.Assign(s, parallel.Pack[float32](s, 3, 4))
			chance()
			kit.Equal(t, tasksOf(d), []int{1, 1})
		})
		chance()
		kit.Equal(t, tasksOf(d), []int{0, 1})
		kit.Run(t, d, func(s scope) {
			kit.Parts[float32](t, s, own.Read(s), 3, 4)
			kit.Parts(t, s, ops.MatMul(s, kept, kept), kit.MM, kit.MM)
		})
	})
}

func TestAReplicaStaysIntactIfItsWorkerCannotTakeItBack(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		d, chance, log := displaced(t, n)
		small, large := keep(t, d, kit.M), keep(t, d, make([]float32, 2<<20))
		a := n.start("a", remote.WithMemoryLimit(4<<20))
		chance()
		kit.Equal(t, tasksOf(d), []int{1, 1})
		kit.Equal(t, strings.Count(log.String(), "cannot go back"), 3)
		kit.Run(t, d, func(s scope) { kit.Parts(t, s, ops.Add(s, small, ops.Sum(s, large)), kit.M, kit.M) })
		time.Sleep(time.Minute) // in which the client's last frees arrive
		kit.Equal(t, a.worker.MemoryInUse(), 0)
	})
}

func TestAStepThatOutlivesAMoveFailsAlone(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		cluster := n.connect([]*host{a, n.start("b")})
		replicas, moved := cluster.Replicas(2), make(chan struct{})
		hold := func(context.Context) error { <-moved; return nil }
		held := kit.Over(t, kit.Before(replicas[0], "DeviceIndex", hold), kit.Before(replicas[1], "DeviceIndex", hold))
		bystander := keep(t, task(cluster, 1), kit.M)
		err := kit.Try(t, held, func(s scope) {
			parallel.Sum(s, parallel.DeviceIndex(s))
			a.kill()
			kit.OK(t, train.Retry(t.Context(), replicas[0], nil, unlogged, func() error { return kit.Try(t, replicas[0], func(s scope) { kit.Scalar(s, 1) }) }))
			close(moved)
		})
		kit.Error(t, err, tensor.Unavailable)
		kit.Is(t, bystander, kit.M)
	})
}

func TestAStepThatOutlivesAMoveDoesNotKeepTheReplicaFromGoingBack(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		replicas := n.connect([]*host{a, n.start("b")}).Replicas(2)
		d := kit.Over(t, replicas...)
		retry := func() {
			kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, func() error { return sumOfIndices(t, d, 2) }))
		}
		ctx, step := customdevice.NewStep(t.Context())
		site := step.NewLane()
		site.Replicas = 2
		site.Group = kit.Must(replicas[0].(driver.Rendezvous).NewGroup(ctx, replicas))
		a.kill()
		retry()
		kit.OK(t, replicas[0].Wait(ctx, site)) // opens a lane, which cannot join the group
		step.End()
		kit.Equal(t, tasksOf(d), []int{1, 1})

		n.start("a")
		for range 2 { // one calls the worker, and the next finds it connected
			time.Sleep(time.Second)
			retry()
		}
		kit.Equal(t, tasksOf(d), []int{0, 1})
	})
}

func TestClosingAClusterEndsItsCallsToALostWorker(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		cluster := n.connect([]*host{a, n.start("b")}, remote.WithTimeout(time.Hour))
		d := kit.Over(t, cluster.Replicas(2)...)
		a.kill()
		defer a.listen().Close() //nolint:errcheck // it never answers
		start := time.Now()
		kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, func() error { return sumOfIndices(t, d, 2) }))
		kit.OK(t, cluster.Close())
		kit.Equal(t, time.Since(start), 10*time.Second)
	})
}
