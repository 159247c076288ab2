package customdevice_test

import (
	"context"
	"io"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// tracked returns d with a check, when the test ends, that each of its buffers was freed once.
func tracked(t *testing.T, d customdevice.Device) customdevice.Device {
	tracker := testutil.TrackBuffers(d)
	t.Cleanup(func() { kit.OK(t, tracker.Err()) })
	return tracker
}

func onOneThread(t *testing.T, d customdevice.Device) customdevice.Device {
	threaded := kit.Must(customdevice.OnOneThread(func() (customdevice.Device, error) { return d, nil }))
	t.Cleanup(func() { kit.OK(t, threaded.Close()) })
	return threaded
}

// stacks returns the ways in which a device can lie beneath a step.
func stacks(t *testing.T) map[string]func(customdevice.Device) customdevice.Device {
	type device = customdevice.Device
	return map[string]func(device) device{
		"alone":      func(d device) device { return d },
		"strict":     func(d device) device { return kit.Must(customdevice.NewFallback(d, customdevice.WithoutHost())) },
		"queued":     func(d device) device { return kit.Async(t, d) },
		"one thread": func(d device) device { return onOneThread(t, d) },
		"parallel":   func(d device) device { return kit.Over(t, d) },
	}
}

func TestADeclinedViewThatKeepsItsShapeIsNoCopy(t *testing.T) {
	for name, stack := range stacks(t) {
		log := logging.New(tracked(t, &kit.CopyOnly{}), logging.WithOnly("Upload", "Download"))
		d := stack(log)
		v := kit.Must(variable.New(t.Context(), d, "v", kit.M))
		body := func(s *ops.Scope, _ []ops.Handle) []ops.Handle {
			x := ops.Reshape(s, ops.StopGradient(s, v.Read(s)), 2, 2)
			v.Assign(s, x)
			return []ops.Handle{x, x}
		}
		traced := function.New("views", body)
		var kept []ops.Handle
		for _, run := range []func(*ops.Scope) []ops.Handle{func(s *ops.Scope) []ops.Handle { return body(s, nil) }, func(s *ops.Scope) []ops.Handle { return traced.Call(s) }} {
			kit.Run(t, d, func(s *ops.Scope) { kept = append(kept, s.Keep(run(s)[0])) })
		}
		v.Destroy(t.Context())
		kept[0].Release()
		kit.Is(t, kept[1], kit.M)
		kept[1].Release()
		kit.Equal(t, append(names(log), name), []string{"Upload", "Download", name})
	}
}

func TestStepsShareOneBufferAtOnce(t *testing.T) {
	d := tracked(t, &kit.CopyOnly{})
	v := kit.Variable(t, d, "v", kit.M)
	var steps sync.WaitGroup
	for range 8 {
		steps.Go(func() {
			for range 50 {
				kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.StopGradient(s, v.Read(s)), kit.M) })
			}
		})
	}
	steps.Wait()
}

func TestValuesThatLeaveADeviceAreReferencesOfItsOwn(t *testing.T) {
	first, second := tracked(t, &kit.CopyOnly{}), tracked(t, &kit.CopyOnly{})
	wrapped := logging.New(first)
	kit.Run(t, kit.Over(t, first, kit.Must(customdevice.NewFallback(second))), func(s *ops.Scope) {
		x := ops.StopGradient(s, parallel.Shard(s, []float32{1}))
		kit.Parts(t, s, parallel.Pack(s, parallel.Unpack(s, x)...), []float32{1}, []float32{})
		kit.Is(t, ops.Copy(s.On(first), ops.StopGradient(s.On(wrapped), ops.Const(s.On(wrapped), kit.M))), kit.M)
	})
}

// A halfWrapped runs ops through a Fallback, and frees on the device itself.
type halfWrapped struct {
	customdevice.Device
	whole *customdevice.Fallback
}

func (h *halfWrapped) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands buffers) (buffers, error) {
	return h.whole.Execute(ctx, site, op, operands)
}

func TestAWrapperMayFreeBeneathItsFallback(t *testing.T) {
	d := tracked(t, &kit.CopyOnly{})
	kit.Run(t, &halfWrapped{d, kit.Must(customdevice.NewFallback(d))}, func(s *ops.Scope) {
		kit.Is(t, ops.StopGradient(s, ops.Const(s, kit.M)), kit.M)
	})
}

// A sliced has buffers that cannot be compared.
type sliced struct{ kit.CopyOnly }

type slicedBuffer []customdevice.Buffer

func (b slicedBuffer) Type() customdevice.Type { return b[0].Type() }

func (d *sliced) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	return slicedBuffer{customdevice.Host{Tensor: t.Clone()}}, nil
}

func (d *sliced) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	return d.CopyOnly.Download(ctx, site, b.(slicedBuffer)[0])
}

func TestViewsThatCannotShareAreCopied(t *testing.T) {
	counted := kit.Must(customdevice.NewFallback(&sliced{}))
	kit.Run(t, counted, func(s *ops.Scope) {
		other := s.On(&kit.CopyOnly{})
		ops.StopGradient(other, ops.Const(other, 1)) // so that frees look for a count
		kit.Is(t, ops.Reshape(s, ops.StopGradient(s, ops.Const(s, kit.M)), 4), []float32{1, 2, 3, 4})
	})
	kit.Equal(t, counted.Counts().OnHost, map[string]int{"Alias": 1, "Reshape": 1})
}

func everyCollective(s *ops.Scope, x ops.Handle) ops.Handle {
	parallel.Barrier(s)
	x = parallel.AllReduceAll(s, []ops.Handle{x, x}, collective.Mean)[1]
	x = parallel.AllGather(s, parallel.Vary(s, parallel.Broadcast(s, x, 0)))
	x = parallel.ReduceScatter(s, parallel.Reduce(s, parallel.Vary(s, x), collective.Max, 0), collective.Product)
	return parallel.Permute(s, parallel.AllToAll(s, parallel.Scatter(s, parallel.Gather(s, x, 0), 0)), []int{0})
}

func TestADeclinedCollectiveOverOneReplicaIsNoCopy(t *testing.T) {
	traced := function.New("collectives", func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{everyCollective(s, in[0])} })
	for name, stack := range stacks(t) {
		for _, data := range [][]float32{{1, 2, 3}, {}} {
			log := logging.New(tracked(t, &kit.CopyOnly{}), logging.WithOnly("Upload", "Download"))
			kit.Run(t, stack(log), func(s *ops.Scope) {
				kit.Is(t, traced.Call(s, everyCollective(s, parallel.Vary(s, ops.Const(s, data))))[0], data)
			})
			kit.Equal(t, append(names(log), name), []string{"Upload", "Download", name})
		}
	}
}

func TestACollectiveOverOneReplicaTakesNoMemoryOnTheCPU(t *testing.T) {
	for name, stack := range stacks(t) {
		leaf := kit.CPU(t, 0)
		for _, d := range []customdevice.Device{leaf, logging.New(leaf)} {
			kit.Run(t, stack(d), func(s *ops.Scope) {
				x := parallel.Vary(s, ops.Fill(s, tensor.Float32, 2, 1024))
				kit.Is(t, parallel.AllGather(s, ops.Sum(s, everyCollective(s, x))), []float32{2048})
				if used := leaf.Memory().InUse; used >= 2*4096 {
					t.Errorf("%s: %d bytes are in use for one value of 4096", name, used)
				}
			})
		}
	}
}

func TestACollectiveOverOneReplicaStillMeetsHooksLogsAndFaults(t *testing.T) {
	sum := func(s *ops.Scope) { parallel.Sum(s, parallel.Shard(s, kit.M)) }
	for _, d := range []customdevice.Device{kit.CPU(t, 0), &kit.CopyOnly{}} {
		log := logging.New(testutil.Inject(d, testutil.AtEvery("AllReduce"), testutil.FlipBit(31)), logging.WithOnly("AllReduce"))
		kit.Run(t, log, func(s *ops.Scope) {
			x := parallel.Vary(s, kit.Scalar(s, 1))
			kit.Is(t, parallel.AllReduce(s, x, collective.Sum), float32(-1))
			kit.Is(t, x, float32(1))
		})
		kit.Equal(t, names(log), []string{"AllReduce"})
		refuse := collective.WithHook(func(int, string, func() error) error { return io.EOF })
		hooked := kit.Must(parallel.New([]customdevice.Device{d}, parallel.WithCollectives(refuse)))
		kit.Error(t, kit.Try(t, hooked, sum), io.EOF, "AllReduce")
		kit.OK(t, hooked.Close())
	}
}
