package testutil_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/lockstep/lockstep/autodiff"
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

// A FLOP takes a nanosecond, and a byte a microsecond.
var processor = testutil.Processor{FLOPS: 1e9, Bandwidth: 1e6}

func zeros(s *ops.Scope, shape ...int) ops.Handle {
	return ops.Const(s, kit.Must(tensor.Zeros(tensor.Float32, shape...)))
}

// simulateStep runs one step on one rank.
func simulateStep(t *testing.T, p testutil.Processor, d func() customdevice.Device, body func(*ops.Scope)) (*testutil.Simulation, error) {
	return testutil.Simulate(t, testutil.Cluster{Ranks: 1, Processor: p}, func(ctx context.Context, r *testutil.Rank) error {
		device := r.Device(d())
		err := ops.Run(ctx, device, func(s *ops.Scope) error { body(s); return nil })
		return errors.Join(err, device.Close())
	})
}

func newCPU() customdevice.Device { return cpu.New(0) }

func computeOf(t *testing.T, s *testutil.Simulation, track string) []kit.Span {
	var file bytes.Buffer
	kit.OK(t, s.WriteTrace(&file))
	return kit.ReadTrace(t, file.Bytes())[track]
}

func TestOpsTakeTimeByTheirShapes(t *testing.T) {
	// Each body also has its gradient taken, with respect to the operands that it makes by v.
	type maker = func(shape ...int) ops.Handle
	const conv, scores = 2 * (2 * 5 * 6 * 6) * (3 * 3 * 3), 2 * (2 * 3 * 4) * 7
	for _, c := range []struct {
		body func(s *ops.Scope, v maker) ops.Handle
		want map[string]time.Duration
	}{
		{
			func(s *ops.Scope, v maker) ops.Handle { return ops.MatMul(s, v(2, 3), v(3, 5)) },
			map[string]time.Duration{"MatMul": 3 * 2 * (2 * 3 * 5)},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle { return ops.Conv2D(s, v(2, 8, 8, 3), v(5, 3, 3, 3)) },
			map[string]time.Duration{"Conv2D": conv, "Conv2DInputGradient": conv, "Conv2DFilterGradient": conv},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle {
				return ops.Conv2D(s, v(2, 8, 8, 6), v(10, 3, 3, 3), ops.WithGroups(2))
			},
			map[string]time.Duration{"Conv2D.2": 2 * conv},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle {
				return ops.Attention(s, v(2, 3, 4, 8), v(2, 7, 2, 8), v(2, 7, 2, 8))
			},
			map[string]time.Duration{"Attention": scores * 2 * 8, "AttentionGradient": scores * 5 * 8},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle {
				return ops.LinearCrossEntropy(s, v(2, 3), v(5, 3), ops.Const(s, []int64{0, 1}))
			},
			map[string]time.Duration{"LinearCrossEntropyGradient": 3 * 2 * (2 * 3 * 5)},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle { return ops.Reshape(s, ops.Add(s, v(2, 3), v(3)), 6) },
			map[string]time.Duration{"Add": 4 * (6 + 3 + 6) * us, "Reshape": 0},
		},
		{
			func(s *ops.Scope, v maker) ops.Handle { return ops.Gather(s, v(100, 3), 0, ops.Const(s, []int64{7})) },
			map[string]time.Duration{"Gather": 4 * (3 + 3) * us},
		},
	} {
		s, err := simulateStep(t, processor, newCPU, func(s *ops.Scope) {
			tape := autodiff.Record(s)
			var sources []ops.Handle
			y := c.body(s, func(shape ...int) ops.Handle {
				x := zeros(s, shape...)
				sources = append(sources, x)
				return x
			})
			autodiff.Gradients(tape, ops.Sum(s, y), sources...)
		})
		kit.OK(t, err)
		got := map[string]time.Duration{}
		for _, span := range computeOf(t, s, "rank 0 compute") {
			got[span.Name] += time.Duration(span.End - span.Start)
		}
		for name, want := range c.want {
			if got[name] != want {
				t.Errorf("%s took %v; want %v", name, got[name], want)
			}
		}
	}
}

// productsTakeAMillisecond is an OpTime.
func productsTakeAMillisecond(op customdevice.Op, _ []customdevice.Type) time.Duration {
	if op.Name == "MatMul" {
		return time.Millisecond
	}
	return 0
}

func TestTheNodesOfATracedCallTakeTheirTimeAsTheyRun(t *testing.T) {
	const ms = time.Millisecond
	cluster := testutil.Cluster{Ranks: 2, MachineLink: testutil.Link{Latency: us}, Processor: testutil.Processor{OpTime: productsTakeAMillisecond}}
	var logged time.Duration
	s, err := testutil.Simulate(t, cluster, func(ctx context.Context, r *testutil.Rank) error {
		log := logging.New(r.Device(cpu.New(0)), logging.WithOnly("MatMul"))
		device, err := parallel.Join(ctx, r.Transport(), []customdevice.Device{log})
		if err != nil {
			return err
		}
		f := function.New("f", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
			sum := parallel.AllReduce(s, ops.MatMul(s, args[0], args[0]), collective.Sum)
			return []ops.Handle{ops.MatMul(s, sum, sum)}
		})
		err = ops.Run(ctx, device, func(s *ops.Scope) error {
			f.Call(s, parallel.ShardLocal(s, kit.M))
			return nil
		})
		for _, e := range log.Record() {
			if r.Index() == 0 {
				logged += e.Duration
			}
		}
		return errors.Join(err, device.Close())
	})
	kit.OK(t, err)
	kit.Equal(t, logged, 2*ms)
	products := computeOf(t, s, "rank 0 compute")
	if len(products) != 2 || products[1].Start-products[0].End < int64(2*us) {
		t.Errorf("got %v; want two products, and the all-reduce's latency between them", products)
	}
}

func TestADeviceThatTellsOfNoNodeTakesItsTimeAllTheSame(t *testing.T) {
	silent := func() customdevice.Device {
		return customdevice.Intercept(cpu.New(0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			call.Site.Timer = nil
			return next(ctx, call)
		}, customdevice.WithWholeCalls())
	}
	copyOnly := func() customdevice.Device { return &kit.CopyOnly{} }
	for _, d := range []func() customdevice.Device{newCPU, silent, copyOnly} {
		s, err := simulateStep(t, testutil.Processor{OpTime: productsTakeAMillisecond}, d, eagerAndTracedProducts)
		kit.OK(t, err)
		kit.Equal(t, s.Total().Time, 2*time.Millisecond)
	}
}

func eagerAndTracedProducts(s *ops.Scope) {
	x := ops.Const(s, kit.M)
	ops.MatMul(s, tracedProduct(s, x), x)
}

func tracedProduct(s *ops.Scope, x ops.Handle) ops.Handle {
	return function.New("square", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		return []ops.Handle{ops.MatMul(s, args[0], args[0])}
	}).Call(s, x)[0]
}

func TestABadOpTimeFailsTheStep(t *testing.T) {
	negative := func(customdevice.Op, []customdevice.Type) time.Duration { return -1 }
	panics := func(customdevice.Op, []customdevice.Type) time.Duration { panic("no time") }
	body := func(s *ops.Scope) { tracedProduct(s, ops.Const(s, kit.M)) }
	_, err := simulateStep(t, testutil.Processor{OpTime: negative}, newCPU, body)
	kit.Error(t, err, tensor.InvalidArgument, "compute time of MatMul")
	_, err = simulateStep(t, testutil.Processor{OpTime: panics}, newCPU, body)
	kit.Error(t, err, tensor.Internal, "no time")
}
