package parallel_test

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

var registerRootsValue = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: "test.RootsValue", Operands: 1, Collective: true,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(ctx context.Context, site customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			return collective.Broadcast(ctx, kit.Must(site.Comm()), out[0].Bytes(), 0)
		},
	})
})

// threeCollectives runs an all-gather, a registered collective and an all-reduce, eagerly and traced. Of three replicas, one has no rows.
func threeCollectives(t *testing.T, d customdevice.Device) {
	body := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		whole := parallel.AllGather(s, in[0])
		first := ops.Apply(s, "test.RootsValue", nil, ops.Sum(s, in[0]))
		return []ops.Handle{whole, parallel.AllReduce(s, first, collective.Max)}
	}
	traced := function.New("collectives", body)
	kit.Equal(t, try(d, func(s *ops.Scope) {
		x := parallel.Shard(s, []float32{3, 4})
		for _, results := range [][]ops.Handle{body(s, []ops.Handle{x}), traced.Call(s, x)} {
			is(t, results[0], []float32{3, 4})
			is(t, results[1], float32(3))
		}
	}), nil)
}

// lastReplicas lists what the last of three replicas may be, and how many of its six collectives are then native.
func lastReplicas(f *kit.Fabric) map[string]func() (customdevice.Device, int64) {
	native := func() customdevice.Device { return f.Attach(cpu.New(2), "fabric 1") }
	declining := func(op string) customdevice.Device { return kit.Failing(native(), op, customdevice.ErrDeclined) }
	return map[string]func() (customdevice.Device, int64){
		"the same":        func() (customdevice.Device, int64) { return native(), 6 },
		"logged":          func() (customdevice.Device, int64) { return logging.New(native()), 6 },
		"queued":          func() (customdevice.Device, int64) { return kit.Must(customdevice.NewAsync(native())), 6 },
		"nested":          func() (customdevice.Device, int64) { return kit.Must(parallel.New([]customdevice.Device{native()})), 6 },
		"a CPU":           func() (customdevice.Device, int64) { return cpu.New(2), 0 },
		"another library": func() (customdevice.Device, int64) { return f.Attach(cpu.New(2), "fabric 2"), 0 },
		"declines one":    func() (customdevice.Device, int64) { return declining("AllGather"), 4 },
		"declines ours":   func() (customdevice.Device, int64) { return declining("test.RootsValue"), 4 },
		"on one thread": func() (customdevice.Device, int64) {
			return kit.Must(customdevice.OnOneThread(func() (customdevice.Device, error) { return native(), nil })), 0
		},
	}
}

func TestAllReplicasTakeOnePathThroughACollective(t *testing.T) {
	kit.OK(t, registerRootsValue())
	fabric := &kit.Fabric{}
	for name, last := range lastReplicas(fabric) {
		for _, processes := range []int{1, 2} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					fabric.Calls.Store(0)
					third, native := last()
					devices := []customdevice.Device{fabric.Attach(cpu.New(0), "fabric 1"), fabric.Attach(cpu.New(1), "fabric 1"), third}
					if processes == 1 {
						threeCollectives(t, kit.Over(t, devices...))
					} else {
						joining(t, [][]customdevice.Device{devices[:2], devices[2:]}, threeCollectives)
					}
					kit.Equal(t, fabric.Calls.Load(), 3*native)
				})
			})
		}
	}
}

func joining(t *testing.T, devices [][]customdevice.Device, program func(*testing.T, customdevice.Device)) {
	var processes sync.WaitGroup
	for process, transport := range testutil.MemoryTransports(len(devices)) {
		processes.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transport, devices[process]))
			program(t, d)
			kit.Equal(t, d.Close(), nil)
		})
	}
	processes.Wait()
}

func TestReplicasThatCannotAllBeNativeHoldNoVote(t *testing.T) {
	var calls atomic.Int32
	count := collective.WithHook(func(_ int, _ string, proceed func() error) error { calls.Add(1); return proceed() })
	d := kit.Must(parallel.New([]customdevice.Device{new(kit.Fabric).Attach(cpu.New(0), "fabric"), cpu.New(1)}, parallel.WithCollectives(count)))
	defer d.Close()
	kit.Run(t, d, func(s *ops.Scope) { parallel.Barrier(s) })
	kit.Equal(t, calls.Load(), 2)
}

func TestAReplicaThatFailsBeforeTheVoteKeepsTheOthersOutOfTheLibrary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := &kit.Fabric{}
		d := kit.Over(t, fabric.Attach(cpu.New(0), "fabric"), kit.Failing(fabric.Attach(cpu.New(1), "fabric"), "AllGather", io.EOF))
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { parallel.AllGather(s, parallel.Shard(s, kit.M)) }), io.EOF, "replica 1")
		kit.Equal(t, fabric.Calls.Load(), 0)
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, parallel.Sum(s, parallel.Shard(s, kit.M)), float32(10)) })
		kit.Equal(t, fabric.Calls.Load(), 2)
	})
}
