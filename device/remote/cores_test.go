package remote_test

import (
	"context"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/internal/cores"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// threadsOp gives the threads that its kernel may use, in the type of its operand.
const threadsOp = "test.Threads"

func init() {
	kit.Must(0, customdevice.Register(customdevice.OpDef{
		Name: threadsOp, Operands: 1,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(ctx context.Context, _ customdevice.Site, _ customdevice.Attrs, _, out []*tensor.Tensor) error {
			kit.Must(tensor.View[int64](out[0]))[0] = int64(cores.Threads(ctx))
			return nil
		},
	}))
}

func threadsOn(t *testing.T, d device) int64 {
	t.Helper()
	threads, err := ops.Eval(t.Context(), d, func(s scope) ops.Handle { return ops.Apply(s, threadsOp, nil, ops.Const(s, int64(0))) })
	kit.OK(t, err)
	return kit.Must(tensor.View[int64](threads))[0]
}

// wantThreads checks each replica of a parallel device.
func wantThreads(t *testing.T, d device, want ...int64) {
	t.Helper()
	kit.Run(t, d, func(s scope) {
		each := parallel.Vary(s, ops.Const(s, int64(0)))
		kit.Parts(t, s, ops.Apply(s, threadsOp, nil, each), want...)
	})
}

// onTwelveCores runs a test whose workers have that many, which no user has chosen.
func onTwelveCores(t *testing.T, test func(*testing.T, *network)) {
	t.Setenv("GOMAXPROCS", "")
	old := runtime.GOMAXPROCS(12)
	defer runtime.GOMAXPROCS(old)
	onNetwork(t, test)
}

func TestWorkersOnOneMachineDivideItsCores(t *testing.T) {
	here, there, old := remote.OnMachine("here"), remote.OnMachine("there"), remote.AsFirstRelease()
	for name, c := range map[string]struct {
		workers []remote.Option
		want    []int64 // for each replica
	}{
		"by their own digests":        {[]remote.Option{nil, nil, nil}, []int64{4, 4, 4}},
		"two of three":                {[]remote.Option{here, there, here}, []int64{6, 12, 6}},
		"among their replicas":        {[]remote.Option{here, here}, []int64{3, 3, 6}},
		"more replicas than cores":    {[]remote.Option{here, here, here, here, here, here, here}, []int64{1, 1, 1, 1, 1, 1, 1, 1}},
		"but not alone":               {[]remote.Option{here, there}, []int64{12, 12, 12, 12}},
		"beside some of old releases": {[]remote.Option{old, nil, old, nil}, []int64{12, 6, 12, 6}},
	} {
		t.Run(name, func(t *testing.T) {
			onTwelveCores(t, func(t *testing.T, n *network) {
				var hosts []*host
				for i, option := range c.workers {
					hosts = append(hosts, n.start(string(rune('a'+i)), option))
				}
				cluster := n.connect(hosts, remote.WithLogger(unlogged))
				wantThreads(t, kit.Over(t, cluster.Replicas(len(c.want))...), c.want...)
			})
		})
	}
}

func TestSharesOfCoresFollowUpdates(t *testing.T) {
	onTwelveCores(t, func(t *testing.T, n *network) {
		a, b, c := n.start("a"), n.start("b"), n.start("c")
		cluster := n.connect([]*host{a, b})
		kit.Equal(t, threadsOn(t, task(cluster, 0)), 6)
		kit.OK(t, cluster.Update(t.Context(), jobOf(a, b, c)))
		kit.Equal(t, threadsOn(t, task(cluster, 0)), 4)
		kit.OK(t, cluster.Update(t.Context(), jobOf(a)))
		kit.Equal(t, threadsOn(t, task(cluster, 0)), 12)
	})
}

func TestALostWorkerHasNoShareOfCoresUntilItIsBack(t *testing.T) {
	onTwelveCores(t, func(t *testing.T, n *network) {
		c := n.start("c")
		cluster := n.connect([]*host{n.start("a"), n.start("b"), c})
		d := kit.Over(t, cluster.Replicas(3)...)
		c.kill()
		synctest.Wait()
		kit.Equal(t, threadsOn(t, task(cluster, 0)), 6)
		n.start("c")
		kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, func() error { return sumOfIndices(t, d, 3) }))
		wantThreads(t, d, 4, 4, 4)
	})
}

func TestAWorkerKeepsTheCoresThatItsUserChose(t *testing.T) {
	t.Setenv("GOMAXPROCS", "6")
	cluster, _ := processes(t, 2)
	wantThreads(t, kit.Over(t, cluster.Replicas(4)...), 6, 6, 6, 6)
}

func TestWorkerProcessesFindThatTheyShareAMachine(t *testing.T) {
	t.Setenv("GOMAXPROCS", "")
	cluster, workers := processes(t, 2)
	all := threadsOn(t, task(connect(t, []string{workers[0].address}), 0))
	if all == 1 {
		t.Skip("one core cannot be divided")
	}
	kit.Equal(t, threadsOn(t, task(cluster, 0)), all/2)
}
