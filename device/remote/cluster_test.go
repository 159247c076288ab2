package remote_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func TestEachTasksDevicesAreListedAndUsable(t *testing.T) {
	t.Parallel()
	cluster, _ := processes(t, 3)
	devices := cluster.Devices()
	kit.Equal(t, []any{len(devices), devices[3].Name().String()}, []any{6, "/job:worker/replica:0/task:1/device:CPU:1"})
	kit.Run(t, task(cluster, 1), func(s scope) {
		m := ops.Const(s, kit.M)
		kit.Is(t, ops.MatMul(s, m, m), kit.MM)
		kit.Is(t, ops.MatMul(s, ops.Const(s.On(task(cluster, 0)), kit.M), ops.Const(s.On(task(cluster, 2)), kit.M)), kit.MM)
	})
	_, err := cluster.Device("/job:worker/task:3/device:CPU:0")
	kit.Error(t, err, tensor.NotFound, "task:2")
}

// This is not parallel, since another test's open step would keep the variable's values alive past the check for leaks.
func TestAParallelDeviceWorksOverWorkersAndLocalDevices(t *testing.T) {
	cluster, _ := processes(t, 2)
	for _, d := range []device{kit.Over(t, cluster.Replicas(2)...), kit.Over(t, task(cluster, 0), kit.CPU(t, 0)), kit.Over(t, task(cluster, 1), task(cluster, 1))} {
		v := kit.Variable(t, d, "v", float32(20), variable.WithValuePerDevice())
		kit.Run(t, d, func(s scope) { v.AssignAdd(s, parallel.Pack[float32](s, 3, -2)) })
		kit.Run(t, d, func(s scope) {
			kit.Parts[float32](t, s, v.Read(s), 23, 18)
			x := parallel.Pack[float32](s, 3, -2)
			kit.Parts[float32](t, s, ops.Mul(s, x, x), 9, 4)
			for reduction, want := range map[collective.Reduction]float32{collective.Sum: 16, collective.Product: 63, collective.Min: 7, collective.Max: 9, collective.Mean: 8} {
				kit.Is(t, parallel.AllReduce(s, parallel.Pack[float32](s, 7, 9), reduction), want)
			}
		})
	}
}

func TestTasksCanBeAddedRemovedAndReplaced(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 2)
	v, old := kit.Variable(t, task(cluster, 0), "v", float32(1)), keep(t, task(cluster, 1), kit.M)
	workers[1].kill()
	kit.Error(t, cluster.Check(t.Context(), "worker", 1), tensor.Unavailable, workers[1].address)
	addresses := []string{workers[0].address, start(t, workers[1].address).address, start(t, kit.Loopback()).address}
	kit.OK(t, cluster.Update(t.Context(), remote.Jobs{"worker": addresses}))
	kit.Run(t, task(cluster, 1), func(s scope) { kit.Is(t, ops.Add(s, v.Read(s), kit.Scalar(s.On(task(cluster, 2)), 2)), float32(3)) })
	_, err := old.Read(t.Context())
	kit.Error(t, err, tensor.Unavailable, "its worker restarted")

	last := keep(t, task(cluster, 2), kit.M)
	kit.OK(t, cluster.Update(t.Context(), remote.Jobs{"worker": addresses[:2]}))
	_, err = last.Read(t.Context())
	kit.Error(t, err, tensor.Unavailable, "has left the cluster")
	kit.Error(t, cluster.Check(t.Context(), "worker", 2), tensor.NotFound)
}

func TestClosingAClientWithWorkInFlightFreesAllOfIt(t *testing.T) {
	t.Parallel()
	served, entered := cpu.New(0), make(chan struct{})
	cluster := connect(t, listen(t, kit.Before(served, "Neg", func(ctx context.Context) error { close(entered); return kit.Block(ctx) })))
	err := kit.Try(t, task(cluster, 0), func(s scope) {
		ops.Neg(s, ops.Const(s, kit.M))
		<-entered
		kit.OK(t, cluster.Close())
	})
	kit.Error(t, err, tensor.Unavailable, "disconnected")
	kit.Eventually(t, "the worker has freed the client's buffers", func() bool { return served.Memory().InUse == 0 })
}

// This is not parallel, since a process that another test starts shares the listening socket until its exec.
func TestAStoppedWorkerFreesItsPort(t *testing.T) {
	worker := kit.Must(remote.Listen(kit.Loopback(), cpu.Devices(1), patiently(nil)...))
	keep(t, task(connect(t, []string{worker.Address()}), 0), kit.M)
	kit.OK(t, errors.Join(worker.Close(), worker.Close()))
	kit.OK(t, kit.Must(remote.Listen(worker.Address(), cpu.Devices(1))).Close())
}

func TestClientsShareOnlyWhatIsPublished(t *testing.T) {
	t.Parallel()
	first, workers := processes(t, 1)
	second := task(connect(t, []string{workers[0].address}), 0)
	kit.Run(t, task(first, 0), func(s scope) { remote.Publish(s, "rate", kit.Scalar(s, 1.2)) })
	kit.OK(t, first.Close())
	kit.Run(t, second, func(s scope) { kit.Is(t, remote.Published(s, "rate"), float32(1.2)) })
	kit.OK(t, remote.Withdraw(t.Context(), second, "rate"))
	kit.Error(t, kit.Try(t, second, func(s scope) { remote.Published(s, "rate") }), tensor.NotFound, `"rate"`)
}

func TestAParallelValueIsAPackedHandle(t *testing.T) {
	t.Parallel()
	var served []*logging.Device
	var addresses []string
	for i := range 3 {
		served = append(served, logging.New(cpu.New(0), logging.WithOnly("Upload", "Download")))
		addresses = append(addresses, listen(t, served[i])...)
	}
	cluster := connect(t, addresses)
	tasks := cluster.Devices()
	parts := []ops.Handle{keep(t, tasks[0], float32(1)), keep(t, tasks[1], float32(2)), keep(t, tasks[2], float32(3))}
	kit.Run(t, kit.Over(t, tasks...), func(s scope) {
		packed := parallel.Pack(s, parts...)
		negated, sums := ops.Neg(s.On(tasks[1]), parallel.Unpack(s, packed)[1]), parallel.Unpack(s, parallel.AllReduce(s, packed, collective.Sum))
		for _, d := range served {
			kit.Equal(t, len(d.Record()), 1) // the first upload
		}
		kit.Is(t, negated, float32(-2))
		for _, sum := range sums {
			kit.Is(t, sum, float32(6))
		}
	}, ops.WithoutCopies())
}

func TestLargeTensorsArriveWhole(t *testing.T) {
	t.Parallel()
	sizes := []int64{4<<20 + 1}
	if kit.Long() {
		sizes = append(sizes, 2<<30+3) // which needs 12 GiB of memory
	}
	for _, size := range sizes {
		cluster, _ := processes(t, 1)
		sent := kit.Must(tensor.Zeros(tensor.Uint8, int(size)))
		for i := len(sent.Bytes()) - 1; i >= 0; i -= 4093 {
			sent.Bytes()[i] = byte(i%251 + 1)
		}
		if got, err := ops.Eval(t.Context(), task(cluster, 0), func(s scope) ops.Handle { return ops.Const(s, sent) }); !got.Equal(sent) {
			t.Errorf("%d bytes came back changed, with error %v", size, err)
		}
	}
}

func TestErrorsKeepTheirCodeAndLineOverTheWire(t *testing.T) {
	t.Parallel()
	for code := tensor.Canceled; code <= tensor.Unauthenticated; code++ {
		d := task(connect(t, listen(t, kit.Failing(cpu.New(0), "Neg", tensor.Errorf(code, "out of paper")))), 0)
		kit.Error(t, kit.Try(t, d, func(s scope) { ops.Neg(s, kit.Scalar(s, 1)) }), code, "Neg on /job:worker", "cluster_test.go", "out of paper")
	}
}

func TestIPv6AddressesWork(t *testing.T) {
	t.Parallel()
	probe, err := net.Listen("tcp", "[::1]:0")
	kit.Need(t, err == nil, "IPv6 on the loopback interface")
	kit.OK(t, probe.Close())
	cluster := connect(t, []string{start(t, "[::1]:0").address, start(t, "[::1]:0").address})
	kit.Run(t, kit.Over(t, cluster.Replicas(2)...), func(s scope) { kit.Is(t, parallel.Sum(s, parallel.Pack(s, 1, 2)), 3) })
}

func TestTwoJobsOnTheSameWorkersDoNotCollide(t *testing.T) {
	t.Parallel()
	first, workers := processes(t, 2)
	var jobs sync.WaitGroup
	for job, cluster := range []*remote.Cluster{first, connect(t, []string{workers[0].address, workers[1].address}), first} {
		d := kit.Over(t, cluster.Replicas(3)...)
		jobs.Go(func() {
			for step := range 30 {
				err := kit.Try(t, d, func(s scope) { kit.Is(t, parallel.Sum(s, parallel.Pack(s, 1000*job, step, 1)), 1000*job+step+1) })
				kit.Equal(t, err, nil)
			}
		})
	}
	jobs.Wait()
}

func TestRemoteDevicesPassTheSuite(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*remote.Cluster) device{
		"alone":    func(cluster *remote.Cluster) device { return task(cluster, 0) },
		"parallel": func(cluster *remote.Cluster) device { return kit.Must(parallel.New(cluster.Replicas(2))) },
	} {
		t.Run(name, func(t *testing.T) {
			if name == "alone" {
				kit.SkipIfShort(t)
			}
			t.Parallel()
			cluster, _ := processes(t, 2)
			kit.OK(t, testutil.TestDevice(t.Context(), func() (device, error) { return kit.Sampled(open(cluster)), nil }))
		})
	}
}
